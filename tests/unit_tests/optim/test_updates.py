"""`model.freeze`, `param_groups` and Muon."""

import logging

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.schema import OptimizerConfig, ParamGroupConfig
from meshtune.components.model.build import build_empty
from meshtune.components.model.selection import hidden_matrices
from meshtune.components.model.source import ModelSource
from meshtune.components.optim import muon
from meshtune.components.optim.optimizer import build_optimizer
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model, tiny_config
from tests.unit_tests.optim.by_hand import ByHand

TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
DDP, MEGATRON = "distributed.strategy=ddp", "distributed.strategy=megatron_fsdp"
MUON = "optimizer._target_=torch.optim.Muon"
ATTENTION, MLP = "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"
# Under pipeline parallelism, each of the patterns for one layer matches nothing that the other rank holds.
SETTINGS = r"""
model: {freeze: ['layers\.0\.self_attn\.[qo]', 'layers\.1\.input_layernorm']}
param_groups:
  - {match: lm_head, lr: 3.0e-3, betas: [0.5, 0.9]}
  - {match: norm, weight_decay: 0}
  - {match: 'layers\.1\.', lr: 5.0e-4, weight_decay: 2}
lr_scheduler: {lr_warmup_ratio: 0.5, lr_decay_steps: 3}
step_scheduler: {local_batch_size: 2}
"""

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def settings_of(name, with_muon):
    if "0.self_attn.q" in name or "0.self_attn.o" in name or "1.input_layernorm" in name:
        return None
    if "embed_tokens" in name:  # It is tied to the head.
        return {"lr": 3e-3, "betas": (0.5, 0.9)}
    if "norm" in name:
        return {"weight_decay": 0}
    return {"muon": with_muon} | ({"lr": 5e-4, "weight_decay": 2} if "layers.1" in name else {})


def with_keys(job, text):
    keys = yaml.safe_load(job.yaml.read_text())
    for section, value in yaml.safe_load(text).items():
        keys[section] = keys[section] | value if isinstance(keys.get(section), dict) else value
    job.yaml.write_text(yaml.safe_dump(keys))
    return job


@pytest.fixture
def moe(tmp_path):
    return with_keys(Job.create(tmp_path, "mixtral", tie_word_embeddings=True), SETTINGS)


def expected(job, with_muon=True):
    model = reference.load(job.model)
    by_hand = ByHand(model, lambda name: settings_of(name, with_muon), schedule=(0.5, 1, 1))
    return reference.train(model, job.batches, optimizer=by_hand)


def assert_same_updates(found, wanted, case=""):
    """Weight by weight, since a small group is lost in the whole model's update."""
    for name in wanted.final:
        own = reference.Trace(initial=wanted.initial, final={name: wanted.final[name]})
        assert reference.update_error(found, own) <= reference.UPDATE_TOLERANCE, f"{case}: {name}"


def assert_all_train_as_by_hand(job, cases, traces):
    wanted = {with_muon: expected(job, with_muon) for with_muon in {MUON in case for case in cases}}
    for case, found in zip(cases, traces, strict=True):
        reference.assert_same_training(found, wanted[MUON in case], case)
        assert_same_updates(found, wanted[MUON in case], case)


def test_one_process_and_its_log(moe, caplog):
    assert_all_train_as_by_hand(moe, ["", MUON], moe.traces(["", MUON]))
    assert r"model.freeze.0, 'layers\.0\.self_attn\.[qo]', freezes 2 weights of 8,192 parameters." in caplog.messages
    assert "param_groups.1, 'norm', has 4 weights of 256 parameters, with lr=0.001, weight_decay=0.0" in caplog.text
    assert "The default group has 5 weights of 78,080 parameters" in caplog.text
    assert "hidden matrices: 12 weights of 164,352 parameters. AdamW updates 5 weights of 8,384" in caplog.text
    (tied,) = {record.message for record in caplog.records if record.levelno >= logging.WARNING}
    assert "model.embed_tokens.weight and lm_head.weight are one tied weight" in tied


def trace_and_resume(job, cases):
    for step, layout in enumerate((TP, MEGATRON, PP), start=1):
        job.run(f"{MUON} {layout} step_scheduler.max_steps={step}")
        torch.distributed.barrier()
    return job.traces(cases), job.refusals([f"{PP} model.freeze=[layers.2]"])


def test_every_layout_and_resuming_on_another(moe):
    cases = [*(f"{MUON} {layout}" for layout in ("", DDP, MEGATRON, TP, CP, PP)), PP]
    by_rank = run_on_ranks(2, trace_and_resume, moe, cases)
    assert_all_train_as_by_hand(moe, cases, by_rank[0][0])
    assert all("model.freeze.0: 'layers.2' matches no weight" in refusal for _, (refusal,) in by_rank)

    wanted, source = expected(moe), dict(reference.load(moe.model).named_parameters())
    exported = reference.Trace(final=dict(reference.load(moe.output / "final").named_parameters()))
    assert_same_updates(exported, wanted)
    frozen = source.keys() - wanted.final.keys()
    assert len(frozen) == 3 and all(torch.equal(exported.final[name], source[name]) for name in frozen)


def trace_and_count_work(job, cases):
    newton_schulz, shapes = muon._newton_schulz, []
    muon._newton_schulz = lambda stack, group: shapes.append(stack.shape) or newton_schulz(stack, group)
    traces = []
    for case in cases:
        before = len(shapes)
        trainer = job.trainer(case)
        del shapes[before:]  # The optimizer is tried on a toy matrix at start-up.
        traces.append(record(trainer))
    return traces, sum(count for count, *_ in shapes)


def test_two_axes_at_once_with_each_matrix_the_work_of_one_rank(moe):
    cases = [f"{MUON} {MEGATRON} {TP}", f"{MUON} {PP}"]
    traces, counts = zip(*run_on_ranks(4, trace_and_count_work, moe, cases), strict=True)
    assert_all_train_as_by_hand(moe, cases, traces[0])
    # Six projections, two routers and four stacks of four experts, in three steps of two runs.
    assert sum(counts) == (6 + 2 + 4 * 4) * 3 * 2 and max(counts) < 1.2 * sum(counts) / 4


@pytest.mark.parametrize("keys", [{}, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "momentum": 0.5}])
def test_muon_is_torchs_but_for_its_rounding(keys):
    generator = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=generator) for shape in ((48, 16), (16, 48))]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    config = OptimizerConfig(_target_="torch.optim.Muon", lr=0.1, **keys)
    optimizers = build_optimizer(config, ours), torch.optim.Muon(theirs, lr=0.1, **keys)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn(one.shape, generator=generator)
            one.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, starts, strict=True):
        assert (one - other).norm() < 0.03 * (other - start).norm()


@pytest.mark.parametrize(
    ("model", "changes", "kinds"),
    [
        ("gpt2", {}, "c_attn c_proj c_fc"),
        ("cohere", {"use_qk_norm": True}, f"{ATTENTION} {MLP}"),
        ("gpt_oss", {}, f"{ATTENTION} router gate_up_proj down_proj"),
        ("qwen3_5", {}, f"{ATTENTION} {MLP} out_proj in_proj_qkv in_proj_z in_proj_a in_proj_b"),
    ],
)
def test_tables_biases_norms_and_kernels_are_no_hidden_matrices(model, changes, kinds):
    names = hidden_matrices(build_empty(ModelSource(tiny_config(model, **changes), None, None)))
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in names} == set(kinds.split())


def test_a_weight_that_the_first_release_gave_to_muon_goes_on_with_adamw(caplog):
    head = torch.nn.Parameter(torch.ones(4, 4))
    head.grad = torch.ones_like(head)
    config = OptimizerConfig(_target_="torch.optim.Muon", lr=0.1, weight_decay=0)
    optimizer = build_optimizer(config, [head], matrices=muon.Matrices.among([]))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"momentum_buffer": torch.ones(4, 4)}}})
    optimizer.step()
    assert torch.allclose(head, torch.tensor(0.9)) and "AdamW instead of Muon" in caplog.text


class Counting(torch.optim.AdamW):
    """Its signature does not say which of a group's values are settings."""

    def __init__(self, params, **arguments):
        super().__init__(params, **arguments)
        self.param_groups[0]["count"] = 0

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["lr"] /= group["count"]
        super().step()


def test_groups_keep_their_settings_and_their_counts_in_a_resumed_run(job):
    with_keys(job, "param_groups: [{match: embed, weight_decay: 1, lr: 0.2}]")
    with_keys(job, f"optimizer: {{_target_: {__name__}.Counting, lr: 0.1}}")
    job.run(f"output_dir={job.folder}/unbroken")
    job.run("step_scheduler.max_steps=1")
    job.run()
    unbroken = job.final_weights(job.folder / "unbroken")
    assert all(torch.equal(weight, unbroken[name]) for name, weight in job.final_weights().items())


def test_a_function_with_groups_of_its_own_gets_a_plain_list():
    matrix, vector, other = (torch.nn.Parameter(torch.ones(shape)) for shape in ((2, 2), (2,), (2, 2)))
    config = OptimizerConfig(_target_="tests.unit_tests.checkpoint.test_resume.decaying_only_matrices", lr=1)
    faster = ParamGroupConfig(match="", lr=2)
    groups = build_optimizer(config, [matrix, vector, other], {matrix: faster, vector: faster}).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(2, 0), (2, 1), (1, 1)]


def test_what_may_change_in_a_resumed_run(job, caplog):
    job.run("step_scheduler.max_steps=1 model.freeze=norm")
    with pytest.raises(UserError, match=r"different run: model.freeze was \['norm'\]"):
        job.run()
    with_keys(job, "param_groups: [{match: mlp, amsgrad: true}]")
    with pytest.raises(UserError, match="does not fit its arguments: param_groups"):
        job.run("model.freeze=norm")
    job.run("model.freeze=norm param_groups.0.amsgrad=false")
    assert "Going on with other settings: param_groups.0.match was None and is now 'mlp'" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model: {freeze: ['*.mlp']}", "model.freeze.0: is no regular expression"),
        ("model: {freeze: [mlp, wte]}", "model.freeze.1: 'wte' matches no weight .* model.embed_tokens.weight, "),
        ("model: {freeze: [weight]}", "leaves no weight to train"),
        ("param_groups: [{match: bias}]", "param_groups.0.match: 'bias' matches no weight"),
        ("{param_groups: [{match: norm}], peft: {dim: 2}}", "matches only weights that are not trained.*lora_A"),
        ("param_groups: [{match: norm, learning_rate: 1}]", "param_groups.0.learning_rate: .* Did you mean 'lr'"),
        ("param_groups: [{match: norm, betas: [2.0, 0.5]}]", "param_groups.0: .*beta"),
        ("{param_groups: [{match: norm, lr: 1}], optimizer: {lr: 0}}", "so that cannot be 0"),
        ("optimizer: {_target_: torch.optim.Muon, ns_steps: 1000000}", "less than 100"),
    ],
)
def test_refusals(job, keys, message):
    with pytest.raises(UserError, match=message):
        with_keys(job, keys).trainer()


def test_a_frozen_weight_is_exported_as_the_source_has_it_though_the_run_holds_it_in_bf16(job):
    save_tiny_model("llama", job.model, torch.float16)
    job.run("precision=bf16 model.freeze=layers.0 step_scheduler.max_steps=1")
    assert main(["export", str(job.output), "-o", str(job.folder / "again" / "final")]) == 0
    for output in (job.output, job.folder / "again"):
        found, source = job.final_weights(output), load_file(job.model / "model.safetensors")
        assert {name for name in source if torch.equal(found[name], source[name])} >= {
            name for name in source if "layers.0" in name
        }
        assert not torch.equal(found["model.embed_tokens.weight"], source["model.embed_tokens.weight"])


def test_lora_with_some_of_the_adapter_frozen(job):
    keys = "{peft: {dim: 4, alpha: 8, modules_to_save: [input_layernorm]}, param_groups: [{match: lora_B, lr: 4.0e-3}]}"
    case = f"{MUON} model.freeze=layers.0 step_scheduler.local_batch_size=2"
    with_keys(job, keys).run(case)
    found = peft.PeftModel.from_pretrained(reference.load(job.model), job.output / "final").get_base_model()

    sharder = job.trainer(case).engine.sharder
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", modules_to_save=["input_layernorm"])
    model = peft.get_peft_model(reference.load(job.model), settings).get_base_model()
    model.load_state_dict({name: sharder.whole(name) for name in sharder.shapes if "lora_" in name}, strict=False)

    def of_weight(name):
        return None if "layers.0" in name else {"muon": "lora_" in name, "lr": 4e-3 if "lora_B" in name else 1e-3}

    wanted = reference.train(model, job.batches, optimizer=ByHand(model, of_weight))
    assert_same_updates(reference.Trace(final=dict(found.named_parameters())), wanted)
    frozen = [name for name, _ in model.named_parameters() if "layers.0" in name]
    assert all(torch.equal(found.get_parameter(name), model.get_parameter(name)) for name in frozen)


def test_verify_passes_also_on_fewer_layers_than_the_patterns_name_and_finds_a_wrong_update(moe, monkeypatch, capsys):
    config = load_config(moe.yaml, [MUON])
    assert verify(config, steps=2, layers=1)
    monkeypatch.setattr(muon, "_newton_schulz", lambda stack, _: stack / stack.norm())
    assert not verify(config, steps=1)
    assert "does not train as one device does: weight update" in capsys.readouterr().out


def test_plan_counts_the_gradients_and_the_state_that_the_run_has(moe):
    config, trainer = load_config(moe.yaml, [MUON]), moe.trainer(MUON)
    trainer.apply_gradients(1, trainer.compute_gradients(1))
    state = sum(value.nbytes for slots in trainer.engine.optimizer.state.values() for value in slots.values())
    memory = Estimator(config, "cpu").estimate(config, 1, nodes=1).memory
    assert (memory.gradients, memory.optimizer) == pytest.approx((4 * trainer.trained_parameters, state), rel=1e-3)
