import contextlib
import io
import subprocess
import sys

import pytest

from meshtune import load_config
from meshtune.cli import main
from meshtune.components.engine.probe import Probe
from meshtune.components.model import build, draws
from meshtune.components.parallel import tensor
from meshtune.components.parallel.sharder import Sharder
from meshtune.components.parallel.step import Step
from meshtune.recipes import verify as recipe
from tests.harness import Job
from tests.ranks import run_on_ranks

PAIRS = "step_scheduler.local_batch_size=2"


def verdict(job, overrides="", plant=None, **options):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        if plant:
            plant(patch)
        passed = recipe.verify(load_config(job.yaml, overrides.split()), **options)
    return passed, [line for line in printed.getvalue().splitlines() if "DIFFERS" in line]


def test_the_command_passes_a_layout_and_leaves_the_outputs_alone(job):
    job.run()
    before = {path: path.stat().st_mtime_ns for path in job.output.rglob("*")}
    command = [
        sys.executable,
        "-m",
        "meshtune",
        "verify",
        "-c",
        job.yaml,
        "--nproc-per-node=2",
        "distributed.tp_size=2",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert all(part in result.stdout for part in ("Step 3", "gradient norm", "gradient of model.", "PASS: tp 2"))
    assert {path: path.stat().st_mtime_ns for path in job.output.rglob("*")} == before


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("opt", ""),  # Its key bias has a gradient that is zero in theory.
        ("mixtral", "optimizer.eps=1e-8 optimizer.lr=1e-8"),
        ("llama", "precision=bf16"),
        ("qwen3", "distributed.strategy=megatron_fsdp"),
    ],
)
def test_right_runs_pass(tmp_path, model, overrides):
    assert run_on_ranks(2, verdict, Job.create(tmp_path, model), overrides) == [(True, [])] * 2


def test_random_weights_are_compared_too(job):
    assert verdict(job, f"model.pretrained_model_name_or_path=null model.config={job.model}") == (True, [])


def test_dropout_stays_on_and_wrong_masks_are_found(job):
    def masks_by_place_in_the_micro_batch(patch):
        patch.setattr(draws, "token_keys", lambda seed, samples, positions: keys(seed, samples - samples[0], positions))

    keys, overrides = draws.token_keys, f"model.overrides.attention_dropout=0.3 peft.dropout=0.2 {PAIRS}"
    assert verdict(job, overrides, steps=2) == (True, [])
    assert not verdict(job, overrides, masks_by_place_in_the_micro_batch, steps=1)[0]


@pytest.mark.parametrize(
    ("model", "changes", "overrides"),
    [
        ("mixtral", {"router_jitter_noise": 0.3, "output_router_logits": True}, ""),
        ("phimoe", {"router_jitter_noise": 0.1, "input_jitter_noise": 0.1}, ""),
        ("deepseek_v3", {"attention_dropout": 0.3}, "model.router_bias_rate=0.01"),
    ],
)
def test_routers_choose_and_are_balanced_under_the_same_noise(tmp_path, caplog, model, changes, overrides):
    assert verdict(Job.create(tmp_path, model, **changes), f"{PAIRS} {overrides}", steps=1) == (True, [])
    assert "keyed" not in caplog.text


def test_what_cannot_be_keyed_is_turned_off_and_that_is_said(tmp_path, caplog):
    assert verdict(Job.create(tmp_path, "opt", layerdrop=0.01, dropout=0.1), steps=1) == (True, [])
    assert "layerdrop=0.01 cannot be keyed" in caplog.text
    assert "starts again with all dropout off" in caplog.text


def test_a_model_too_large_is_cut_and_that_is_said(tmp_path, caplog, monkeypatch):
    job = Job.create(tmp_path, "gemma2", num_hidden_layers=5)
    assert verdict(job, layers=3, steps=1) == (True, [])
    monkeypatch.setattr(recipe, "_BYTES_PER_PARAMETER", 10**12)
    assert verdict(job, steps=1) == (True, [])
    assert "first 3 of the model's 5 layers." in caplog.text
    assert "first 2 of the model's 5 layers, because" in caplog.text


def drop_the_qk_norm_reduction(patch):
    viewing = tensor.viewing_parameters
    patch.setattr(
        tensor,
        "viewing_parameters",
        lambda module, views: viewing(module, {k: v for k, v in views.items() if "norm" not in k}),
    )
    patch.setattr(Probe, "mismatch", lambda *_: None)  # The start-up check would catch it first.


def take_a_mean_of_means(patch):
    def forward_backward(self, micro_batches, scale, objective):
        total = sum(batch.labels[:, 2].sum() for batch in micro_batches)
        losses = [self._sharder.module(batch) for batch in micro_batches]
        sum(
            loss / batch.labels[:, 2].sum() / len(losses) for loss, batch in zip(losses, micro_batches, strict=True)
        ).backward()
        assert scale == 1 / total
        return sum(losses).detach().double()

    patch.setattr(Step, "forward_backward", forward_backward)


def untie_the_head(patch):
    patch.setattr(build, "retie", lambda *_: None)


def freeze_the_embedding(patch):
    patch.setattr(Probe, "freeze_unused", lambda _, model: model.model.get_input_embeddings().requires_grad_(False))


def skip_clipping(patch):
    patch.setattr(Sharder, "scale_gradients", lambda *_: None)


def test_a_missing_qk_norm_reduction_is_named_on_every_rank(tmp_path):
    job = Job.create(tmp_path, "qwen3")
    (passed, lines), (passed_on_rank_1, _) = run_on_ranks(
        2, verdict, job, "distributed.tp_size=2", drop_the_qk_norm_reduction
    )
    assert not passed and not passed_on_rank_1
    gradients = [line for line in lines if "gradient of" in line]
    assert gradients and all("q_norm" in line or "k_norm" in line for line in gradients[:4])


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        (take_a_mean_of_means, "gradient of model."),
        (untie_the_head, "gradient of model.embed_tokens.weight"),
        (freeze_the_embedding, "gradient of model.embed_tokens.weight"),
        (skip_clipping, "weight update"),
    ],
)
def test_a_planted_fault_exits_with_1_and_is_named(job, monkeypatch, capsys, plant, named):
    plant(monkeypatch)
    with pytest.raises(SystemExit) as exit_:
        main(["verify", "--config", str(job.yaml), PAIRS])
    assert exit_.value.code == 1
    assert any("DIFFERS" in line and named in line for line in capsys.readouterr().out.splitlines())


def scale_the_gradients(patch):
    forward_backward = Step.forward_backward
    patch.setattr(
        Step, "forward_backward", lambda self, own, scale, *rest: forward_backward(self, own, 1.2 * scale, *rest)
    )


def test_bf16s_noise_in_the_routing_does_not_hide_a_wrong_scale(tmp_path):
    job = Job.create(tmp_path, "mixtral", num_local_experts=16)
    ((passed, lines),) = run_on_ranks(1, verdict, job, "precision=bf16 step_scheduler.max_steps=1", scale_the_gradients)
    assert not passed and any("gradient norm" in line for line in lines)
