import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mixtral import modeling_mixtral

from meshtune import UserError, load_config
from meshtune.components.model.balance import BalanceLoss
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job
from tests.tiny_models import random_rows

TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
SP, AC = "distributed.sequence_parallel=true", "distributed.activation_checkpointing=true"
MEGATRON, INTERLEAVED = "distributed.strategy=megatron_fsdp", "distributed.pipeline.pp_schedule=interleaved1f1b"
PAIRS = "step_scheduler.local_batch_size=2"


def balanced_job(folder, model="mixtral"):
    """Tokens after the last label count, and a duplicate counts twice. The second step leaves ranks idle."""
    rows = random_rows(6)
    rows[1]["labels"][-2:] = [-100, -100]
    rows[1]["labels"][1] = 5
    return Job.create(folder, model, [rows[0], *rows], 6, output_router_logits=True, router_aux_loss_coef=1.0)


@pytest.mark.parametrize("model", ["mixtral", "qwen3_next"])
def test_the_micro_batch_does_not_matter(tmp_path, model):
    job = balanced_job(tmp_path, model)
    expected = job.expected()
    for size in (1, 2, 4) if model == "mixtral" else (2,):
        reference.assert_same_training(job.trace(f"step_scheduler.local_batch_size={size}"), expected)


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (2, ["", MEGATRON, f"{TP} {SP} {AC}", f"{CP} {AC}", PP]),
        (4, [f"{PP} {TP} {INTERLEAVED}", f"{TP} {CP} {MEGATRON}"]),
    ],
    ids=["two", "four"],
)
def test_neither_the_layout_nor_its_padding_matters(tmp_path, world_size, cases):
    balanced_job(tmp_path).check(world_size, [f"{case} {PAIRS}" for case in cases])


def test_the_user_turns_it_on_and_it_is_logged_apart(tmp_path):
    job = Job.create(tmp_path, "mixtral")
    job.run(f"output_dir={tmp_path}/without")
    job.run("model.overrides.output_router_logits=true model.overrides.router_aux_loss_coef=1.0")
    with_it, without = job.metrics()[0], job.metrics(output=tmp_path / "without")[0]
    assert with_it.keys() - without.keys() == {"balance_loss", "max_expert_load"}
    assert with_it["loss"] == pytest.approx(without["loss"], rel=1e-6)
    assert with_it["grad_norm"] != pytest.approx(without["grad_norm"], rel=1e-4)
    prompts = torch.tensor([[5, 6, 7], [8, 9, 10]])
    exported = AutoModelForCausalLM.from_pretrained(job.output / "final")
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]])
    assert exported.generate(prompts, attention_mask=mask, min_new_tokens=2, max_new_tokens=2).shape == (2, 5)


def test_verify_covers_it(tmp_path, monkeypatch, capsys):
    config = load_config(balanced_job(tmp_path).yaml)
    assert verify(config, steps=1)
    assert "balance loss" in capsys.readouterr().out
    count = BalanceLoss.count
    monkeypatch.setattr(BalanceLoss, "count", lambda *arguments: count(*arguments[:-1], arguments[-1] / 2))
    assert not verify(config, steps=1)


def test_another_definition_is_refused(tmp_path, monkeypatch):
    usual = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda logits, *rest: usual(logits[:1], *rest))
    with pytest.raises(UserError, match="output_router_logits=false"):
        balanced_job(tmp_path).trainer()
