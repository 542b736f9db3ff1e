"""Raw gradients are compared, because a factor in the experts' would hardly show in a loss curve."""

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from meshtune import UserError, load_config
from meshtune.components.model.bias_balancing import BiasBalancing
from meshtune.components.model.structure import fused_experts, unwrapped
from meshtune.components.parallel import expert
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, held_share, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, save_tiny_model, write_rows
from tests.unit_tests.model.test_lora import LORA, stock_training, traces_with_nonzero_b

EP2, EP4 = (f"distributed.ep_size={size} step_scheduler.local_batch_size=2" for size in (2, 4))
TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
SP, AC = "distributed.sequence_parallel=true", "distributed.activation_checkpointing=true"
DDP, HSDP = "distributed.strategy=ddp", "distributed.dp_replicate_size=2"
RATE = 0.05

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def moe_job(folder, model, **changes):
    """The second step has one row, which leaves ranks idle."""
    return Job.create(folder / model, model, random_rows(10), 9, **changes)


def traces_of_all(cases):
    return [job.traces(overrides) for job, overrides in cases]


def check_all(world_size, cases):
    by_rank = run_on_ranks(world_size, traces_of_all, cases)
    for index, (job, overrides) in enumerate(cases):
        expected = job.expected()
        for number, case in enumerate(overrides):
            reference.assert_same_training(by_rank[0][index][number], expected, f"{job.folder.name} {case}")
            size = 4 if EP4 in case else 2
            assert all(held_share(rank[index][number], ".experts.") <= 1 / size for rank in by_rank), case


def test_two_ranks(tmp_path):
    cases = [
        (moe_job(tmp_path, "mixtral", output_router_logits=True, router_aux_loss_coef=1.0), [EP2, f"{EP2} {TP} {SP}"]),
        (moe_job(tmp_path, "qwen3_moe"), [f"{EP2} {DDP}", f"{EP2} {CP} {AC}"]),
        (moe_job(tmp_path, "deepseek_v3"), [f"{EP2} {TP}"]),
        (moe_job(tmp_path, "gpt_oss"), [f"{EP2} {AC}"]),
        (moe_job(tmp_path, "nemotron_h"), [EP2]),
    ]
    check_all(2, cases)


def test_four_ranks(tmp_path):
    cases = [
        (moe_job(tmp_path, "mixtral"), [EP4, f"{EP2} {HSDP}", f"{EP2} {DDP} {TP}"]),
        (moe_job(tmp_path, "qwen3_moe"), [EP2, f"{EP4} {TP} {CP} {SP}"]),
        (moe_job(tmp_path, "deepseek_v3"), [f"{EP2} {PP}", f"{EP4} {HSDP} {AC}"]),
        (moe_job(tmp_path, "gpt_oss"), [f"{EP4} {TP}", f"{EP2} {CP}"]),
    ]
    check_all(4, cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize(
    ("world_size", "layouts"),
    [
        (2, [EP2, f"{EP2} {TP}", f"{EP2} {CP}"]),
        (4, [EP4, f"{EP4} {TP}", f"{EP4} {CP}", f"{EP2} {PP}", f"{EP2} {HSDP}"]),
        (8, [f"{EP4} {PP}", f"{EP4} {HSDP}"]),
    ],
    ids=["two", "four", "eight"],
)
def test_both_sizes_alone_and_with_each_other_axis(tmp_path, world_size, layouts, model):
    check_all(world_size, [(moe_job(tmp_path, model), layouts)])


def rows_computed(job, cases):
    """For each case: its trace, the rows that this rank's experts got, and the most experts that it ever saw."""
    found, dispatch = [], expert._dispatch

    def watched(count, group, own, *arguments):
        return dispatch(
            count, group, lambda rows, *rest: counts.append(int(rows.any(1).sum())) or own(rows, *rest), *arguments
        )

    expert._dispatch = watched
    for case in cases:
        counts, seen = [], []
        trainer = job.trainer(case)
        for layer in fused_experts(trainer.engine.model.model).values():
            gate = unwrapped(layer)._apply_gate
            layer._apply_gate = lambda rows, layer=layer, gate=gate, seen=seen: (
                seen.append(len(layer.down_proj)) or gate(rows)
            )
        counts.clear()
        found.append((record(trainer), sum(counts), max(seen)))
    return found


def test_a_rank_whose_experts_get_no_token_neither_hangs_nor_computes(tmp_path):
    job = moe_job(tmp_path, "gpt_oss")
    tensors = load_file(file := job.model / "model.safetensors")
    biases = {key: torch.tensor([9.0, 9.0, -9.0, -9.0]) for key in tensors if key.endswith("router.bias")}
    save_file({key: tensor.clone() for key, tensor in (tensors | biases).items()}, file)
    busy, idle = run_on_ranks(2, rows_computed, job, [EP2, f"{EP2} {TP} {AC}"])
    for (trace, rows, seen), (_, no_rows, seen_too) in zip(busy, idle, strict=True):
        reference.assert_same_training(trace, job.expected())
        assert rows > 0 and no_rows == 0 and seen == seen_too == 2


def lora_traces(cases):
    return [traces_with_nonzero_b(job, overrides) for job, overrides in cases]


def test_lora_on_experts_and_routers_equals_stock_peft(tmp_path):
    targets = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    named = f"peft.target_modules=[q_proj] peft.target_parameters=[{','.join(targets)}]"
    mixtral, gpt_oss = moe_job(tmp_path, "mixtral"), moe_job(tmp_path, "gpt_oss")
    cases = [(mixtral, [EP2, f"{EP4} {TP} {AC}"]), (gpt_oss, [f"{EP2} {PP} {named}"])]
    of_mixtral, of_gpt_oss = run_on_ranks(4, lora_traces, cases)[0]
    for trace in of_mixtral:
        assert held_share(trace, "experts.lora_B") == 1 / 4
        reference.assert_same_training(trace, stock_training(mixtral, trace.initial))
    for trace in of_gpt_oss + traces_with_nonzero_b(gpt_oss, [named]):
        assert any("router.lora_A" in name for name in trace.initial)
        expected = stock_training(gpt_oss, trace.initial, target_modules=["q_proj"], target_parameters=targets)
        reference.assert_same_training(trace, expected)


def runs_and_checks(runs, checks):
    for job, overrides in runs:
        job.run(overrides)
        dist.barrier()
    return [verify(load_config(job.yaml, overrides.split()), steps=2) for job, overrides in checks]


def test_resuming_at_another_size_and_the_other_methods(tmp_path):
    job = Job.create(tmp_path, "qwen3_moe", batch_size=6)
    adapters = f"{LORA} peft.moe_rank_scaling=true optimizer.lr=0.02"
    runs = [(job, f"{EP2} step_scheduler.max_steps=1"), (job, f"{EP4} step_scheduler.max_steps=2")]
    runs.append((job, f"{EP4} {adapters} output_dir={tmp_path}/lora step_scheduler.max_steps=2"))
    pairs = write_rows(tmp_path / "pairs.jsonl", random_pairs(8))
    checks = [f"{EP4} method.name=dpo dataset.path={pairs} {adapters}", f"{EP2} optimizer._target_=torch.optim.Muon"]
    checks.append(f"{EP4} method.name=distill method.teacher={tmp_path}/lora")
    dense = save_tiny_model("llama", tmp_path / "dense")
    checks.append(f"{EP4} {TP} method.name=distill method.teacher={dense}")
    checks.append(f"{EP2} {PP} method.name=dpo dataset.path={pairs} method.reference={dense}")
    assert run_on_ranks(4, runs_and_checks, runs, [(job, check) for check in checks])[0] == [True] * 5

    job.run()
    final = dict(reference.load(job.output / "final").named_parameters())
    assert reference.update_error(reference.Trace(final=final), job.expected()) < reference.UPDATE_TOLERANCE
    for name in ("lora", "unbroken"):
        job.run(f"{adapters} output_dir={tmp_path}/{name}")
    models = [
        peft.PeftModel.from_pretrained(reference.load(job.model), tmp_path / name / "final")
        for name in ("lora", "unbroken")
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-5)
    assert {tuple(layer.r.values()) for layer in fused_experts(models[0].get_base_model()).values()} == {(2,)}


def with_bias_balancing(model, batches):
    """The paper's rule, on the choices for every token of every row."""
    gates = [layer.mlp.gate for layer in model.model.layers]
    chosen = {gate: [] for gate in gates}
    for gate in gates:
        gate.register_forward_hook(lambda gate, _, output: chosen[gate].append(output[2].flatten()))

    def balance(*_):
        for gate in gates:
            load = torch.cat(chosen[gate]).bincount(minlength=8).double()
            gate.e_score_correction_bias += RATE * torch.sign(load.mean() - load)
            chosen[gate].clear()

    optimizer = torch.optim.AdamW(model.parameters(), **reference.ADAM)
    optimizer.register_step_post_hook(balance)
    return reference.train(model, batches, optimizer=optimizer), [gate.e_score_correction_bias for gate in gates]


def traces_and_biases(job, cases):
    trainers = (job.trainer(f"{case} model.router_bias_rate={RATE}") for case in cases)
    return [(record(one), list(map(one.engine.sharder.whole, one.engine.balanced_biases))) for one in trainers]


def test_bias_balancing_counts_each_token_of_the_global_batch_once(tmp_path, monkeypatch):
    rows = random_rows(12)
    rows[1]["labels"][-3:] = [-100] * 3
    job = Job.create(tmp_path, "deepseek_v3", [rows[0], *rows], 6)
    expected, biases = with_bias_balancing(reference.load(job.model), job.batches)
    assert biases[0].abs().max() > RATE
    found = run_on_ranks(2, traces_and_biases, job, [f"{EP2} {TP} {SP}", f"{EP2} {CP} {AC}", f"{PP} {AC}"])[0]
    for trace, own in found:
        reference.assert_same_training(trace, expected)
        torch.testing.assert_close(own, biases, rtol=0, atol=1e-6)

    for steps in (1, 3):
        job.run(f"model.router_bias_rate={RATE} step_scheduler.max_steps={steps}")
    exported = [layer.mlp.gate.e_score_correction_bias for layer in reference.load(job.output / "final").model.layers]
    torch.testing.assert_close(exported, biases, rtol=0, atol=1e-6)
    config = load_config(job.yaml, [f"model.router_bias_rate={RATE}"])
    assert verify(config, steps=2)
    monkeypatch.setattr(BiasBalancing, "reset", lambda _: None)
    assert not verify(config, steps=3)


def test_what_cannot_work_is_refused(tmp_path, job):
    dense = run_on_ranks(2, job.refusals, [EP2])[0]
    odd = run_on_ranks(2, moe_job(tmp_path, "mixtral", num_local_experts=3).refusals, [EP2])[0]
    assert "has no experts" in dense[0] and "does not divide the 3 experts. Use one of: 1, 3" in odd[0]
    for overrides, message in {
        EP2: "--nproc-per-node 2",
        f"{EP2} distributed.strategy=megatron_fsdp": "does not work with ep_size",
        "model.router_bias_rate=0.1": "no bias buffer",
        "model.router_bias_rate=0.1 peft=lora": "an adapter cannot hold",
    }.items():
        with pytest.raises(UserError, match=message):
            job.trainer(overrides)
