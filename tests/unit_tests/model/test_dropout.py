"""Dropout's masks depend on what they are drawn for, and on nothing of how the work is split."""

import itertools

import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

from meshtune import UserError, load_config
from meshtune.components.engine.probe import Probe
from meshtune.components.model import draws, dropout
from meshtune.components.model.attention import segments, tiles
from meshtune.components.model.language_model import ForwardPath
from meshtune.recipes.reference_dropout import PlainDropout
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows
from tests.unit_tests.checkpoint.test_resume import run_until

TP, CP, PP, EP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp", "ep"))
SP, AC = f"{TP} distributed.sequence_parallel=true", "distributed.activation_checkpointing=true"
SINGLES, TRIPLES = (f"step_scheduler.local_batch_size={size}" for size in (1, 3))
LORA = "peft.dim=4 peft.alpha=8 peft.dropout=0.1 peft.target_modules=all-linear"
OWN_PLAN = f'{TP} distributed.tp_plan={{"[qkv]_proj":"colwise","o_proj":"rowwise","down_proj":"rowwise_split_input"}}'
KINDS = {
    # Modules: after the embedding, and on terms of a sum over tensor-parallel ranks.
    "modules": ("gpt2", {"embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1}, ""),
    # Functions, on the plain path: also inside the MLP, whose features are cut in the middle of a group of four.
    # Under TP each rank has one head.
    "functions": ("xglm", {"dropout": 0.1, "activation_dropout": 0.1, "attention_dropout": 0.1}, ""),
    "lora": ("llama", {"attention_dropout": 0.1}, LORA),
    # Its soft cap takes attention to the general kernel.
    "capped": ("gemma2", {"attention_dropout": 0.1}, ""),
    "jitter": ("mixtral", {"router_jitter_noise": 0.1}, ""),
    # Its blocks lie in a module of their own, and the embedding's dropout beside that.
    "nested": ("bert", {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}, ""),
}


def job_of(kind, folder, **options):
    model, changes, overrides = KINDS[kind]
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"vocab_size": 127, "d_model": 64, "num_layers": 2, "attention_heads": 2, "ffn_dim": 92}
        of_bert = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
        variants = {"xglm": ("xglm", sizes), "bert": ("bert", {"vocab_size": 127, "is_decoder": True, **of_bert})}
        patch.setattr("tests.tiny_models.VARIANTS", variants)
        return Job.create(folder, model, **options, **changes), overrides


def expected(job, overrides, initial, seed=42):
    model, rate = reference.load(job.model), 0.1 if "peft" in overrides else 0
    if rate:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        model = model.get_base_model()
        model.load_state_dict(initial, strict=False)
    blocks = [name for name, module in model.named_modules() if type(module).__name__.endswith(("Layer", "2Block"))]
    masks, steps = PlainDropout(model, blocks, rate), itertools.count(1)

    def loss(model, rows):
        masks.seed, total = (seed, next(steps)), 0
        counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
        for index, row in enumerate(rows):
            with masks.of_sample(index, len(row["input_ids"])):
                total = total + reference.mean_loss(model, [row]) * counts[index]
        return total / sum(counts), {}

    return reference.train(model, job.batches, method=loss)


def traces(cases):
    found = []
    for job, overrides in cases:
        trainer = job.trainer(overrides)
        found.append(record(trainer))
        assert not trainer.engine.model.dropout.unkeyed, overrides
    return found


def check(cases, found):
    truth = {}
    for (job, overrides), trace in zip(cases, found, strict=True):
        if job.folder not in truth:
            truth[job.folder] = expected(job, overrides, trace.initial)
        reference.assert_same_training(trace, truth[job.folder], f"{job.folder.name} {overrides}")


@pytest.mark.parametrize("kind", KINDS)
def test_one_process_trains_as_the_reference_at_any_micro_batch_size(tmp_path, kind):
    job, overrides = job_of(kind, tmp_path)
    cases = [(job, f"{overrides} {SINGLES}"), (job, f"{overrides} {TRIPLES} {AC}")]
    found = traces(cases)
    check(cases, found)
    with pytest.raises(AssertionError, match="step 1"):
        reference.assert_same_training(found[0], expected(job, overrides, found[0].initial, seed=43))


def test_every_layout_trains_as_the_reference(tmp_path):
    layouts = {
        "modules": ["", f"{SP} {AC}", CP, PP],
        "functions": [TP],
        "lora": ["", SP, OWN_PLAN, f"{CP} {AC}", PP],
        "capped": [CP],
        "jitter": [EP, TP, CP, PP],
        "nested": [TP, PP],
    }
    jobs = {kind: job_of(kind, tmp_path / kind) for kind in layouts}
    cases = [(job, f"{own} {TRIPLES} {layout}") for kind, (job, own) in jobs.items() for layout in layouts[kind]]
    check(cases, run_on_ranks(2, traces, cases)[0])


def test_the_plain_path_has_the_same_masks(tmp_path, monkeypatch):
    mismatch = Probe.mismatch
    monkeypatch.setattr(Probe, "mismatch", lambda self, path: "it is told so" if path.flat else mismatch(self, path))
    job, overrides = job_of("modules", tmp_path)
    trainer = job.trainer(overrides)
    assert trainer.engine.model.path == ForwardPath("eager", shortcuts=False)
    check([(job, overrides)], [record(trainer)])


@pytest.mark.parametrize("longest_tiled", [0, 99])
def test_tiles_and_windows_of_attention_are_parts_of_one_mask(tmp_path, monkeypatch, longest_tiled):
    monkeypatch.setattr(segments, "QUERY_TILE", 5)
    monkeypatch.setattr(tiles, "_TILE", 5)
    monkeypatch.setattr(tiles, "LONGEST", longest_tiled)
    cases = [(Job.create(tmp_path, "mistral", attention_dropout=0.1, sliding_window=7), TRIPLES)]
    check(cases, traces(cases))


def test_compiled_blocks_have_the_same_masks(tmp_path, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile_(*args, **options, backend="eager"))
    job, overrides = job_of("functions", tmp_path, rows=random_rows(8))
    cases = [(job, f"{overrides} {LORA} {TRIPLES} {AC} compile.enabled=true")]
    try:
        check(cases, traces(cases))
    finally:
        torch.compiler.reset()


def test_a_run_resumes_with_the_same_masks_on_other_micro_batches(tmp_path):
    job, _ = job_of("modules", tmp_path)
    run_until(job, SINGLES, 1)
    assert len(job.metrics()) == 1
    job.run(TRIPLES)
    losses = expected(job, "", None).losses
    assert [line["loss"] for line in job.metrics()] == pytest.approx(losses, rel=reference.GRADIENT_TOLERANCE)


def test_the_rate_holds_and_masks_are_independent():
    def mask(seed=0, step=1, sample=0, site="a#1", position=0, feature=0, head=None):
        keys = draws.token_keys((seed, step), torch.full([512], sample), position + torch.arange(512))
        keys = draws.fold(keys, draws.number_of(site))
        return 1 - draws.kept(keys if head is None else draws.fold(keys, head), feature, 1024, 0.1).double()

    changes = [{"seed": 1}, {"step": 2}, {"seed": 1, "step": 0}, {"sample": 1}, {"site": "a#2"}, {"site": "b#1"}]
    changes += [{"position": 1}, {"head": 0}, {"head": 1}, *({"feature": shift} for shift in (1, 2, 3, 4))]
    masks = torch.stack([mask(**change) for change in ({}, *changes)])
    deviation = masks[0].numel() ** -0.5
    assert (masks.mean((1, 2)) - 0.1).abs().max() < 4 * 0.3 * deviation
    assert (masks.flatten(1).corrcoef() - torch.eye(len(masks))).abs().max() < 4 * deviation
    for dim in (1, 2):  # Tokens and features vary as much as chance has them do.
        assert masks.sum(dim).var() / (masks.shape[dim] * 0.09) == pytest.approx(1, abs=0.06)


def test_a_models_sites_samples_and_steps_have_masks_of_their_own(tmp_path, monkeypatch):
    keys, kept = [], draws.kept
    monkeypatch.setattr(draws, "kept", lambda rows, *others: keys.append(rows.flatten()) or kept(rows, *others))
    job, overrides = job_of("functions", tmp_path, rows=random_rows(1) * 4, batch_size=2)
    job.trace(f"{overrides} {LORA} {SINGLES}")
    # For each sample: the embedding, and for each of two layers, six adapters, three hidden states and the attention.
    assert len(keys) == 4 * (1 + 2 * 10)
    assert len(torch.cat(keys).unique()) == len(torch.cat(keys))


def test_jitter_is_uniform():
    values = draws.uniform(draws.fold(torch.tensor(0), torch.arange(256)), 0, 256).flatten().sort().values
    assert 0 < values[0] < values[-1] < 1
    # Kolmogorov's bound at one in a thousand.
    assert (values - torch.linspace(0, 1, len(values))).abs().max() < 1.95 / len(values) ** 0.5


def planted(monkeypatch, noise):
    forward = modeling_llama.LlamaAttention.forward

    def noisy(self, *args, **kwargs):
        output, weights = forward(self, *args, **kwargs)
        return noise(output, self.attention_dropout) if self.training else output, weights

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", noisy)


def test_randomness_that_cannot_be_keyed_is_named_once(tmp_path, monkeypatch, caplog):
    def noise(hidden, rate):
        if rate:
            hidden = hidden * (torch.rand(len(hidden), 1, 1) + 1 - rate).floor()  # Drop path.
            hidden = hidden * torch.nn.functional.dropout(torch.ones(64), rate) + rate * torch.randn_like(hidden)
        return hidden

    planted(monkeypatch, noise)
    Job.create(tmp_path, attention_dropout=0.1).trace(SINGLES)
    for function in ("rand", "dropout", "randn_like"):
        assert caplog.text.count(f"The randomness of {function} in model.layers.* cannot be keyed") == 1


def test_the_idle_draws_of_layerdrop_are_not_named(tmp_path):
    cases = [(Job.create(tmp_path, "opt", dropout=0.1), TRIPLES)]
    check(cases, traces(cases))


def test_randomness_that_no_setting_turns_off_is_named(job, monkeypatch, caplog):
    planted(monkeypatch, lambda hidden, _: hidden + 0.1 * torch.randn_like(hidden))
    with pytest.raises(UserError, match=r"No reference can repeat the model's draws \(randn_like\)"):
        verify(load_config(job.yaml, []))
    assert "none of its settings turns off (randn_like)" in caplog.text


def test_every_random_function_of_torch_is_watched():
    def is_random(name):
        overloads = getattr(torch.ops.aten, name, None)
        names = overloads.overloads() if hasattr(overloads, "overloads") else []
        return any(torch.Tag.nondeterministic_seeded in getattr(overloads, one).tags for one in names)

    public = [(owner, name) for owner in (torch, torch.Tensor, torch.nn.functional) for name in dir(owner)]
    random = {getattr(owner, name): name for owner, name in public if name[0] != "_" and is_random(name)}
    assert len(random) > 20
    unwatched = {name for function, name in random.items() if function not in dropout._RANDOM_FUNCTIONS}
    # One is a module, and the others are recurrent layers, which no decoder has.
    assert unwatched == {"random", "gru", "lstm", "miopen_rnn", "rnn_relu", "rnn_tanh"}
