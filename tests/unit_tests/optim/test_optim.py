import inspect
import pkgutil

import numpy as np
import pytest
import torch
import yaml

from meshtune import UserError
from meshtune.cli import main
from meshtune.components.config.schema import WEIGHT_DECAYS, LrSchedulerConfig, OptimizerConfig, StepSchedulerConfig
from meshtune.components.optim.optimizer import build_optimizer, check_optimizer, learning_rate

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"lr_decay_style": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"lr_decay_style": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_decay_style": "linear", "min_lr": 0.2, "lr_decay_steps": 4}, [0.5, 1, 1, 0.6, 0.2, 0.2]),
        ({"lr_decay_style": "cosine"}, [0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
        ({"lr_decay_style": "wsd", "wsd_decay_steps": 2}, [0.5, 1, 1, 1, 1, 0.5]),
    ],
)
def test_schedules(keys, expected):
    config = LrSchedulerConfig(lr_warmup_steps=2, **keys)
    assert [learning_rate(config, 1.0, step, total_steps=6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize(("total", "warm_up"), [(9, 0), (40, 4), (50_000, 1000)])
def test_an_automatic_warm_up_rises_from_init_lr(total, warm_up):
    config = LrSchedulerConfig(lr_decay_style="linear", lr_warmup_steps="auto", init_lr=0.2)
    expected = [*np.linspace(0.2, 1, warm_up + 1)[:-1], 1, 1 - 1 / (total - warm_up)]
    assert [learning_rate(config, 1.0, step, total) for step in range(1, warm_up + 3)] == pytest.approx(expected)


@pytest.mark.parametrize(("ratio", "total", "steps"), [(0.07, 100, 7), (0.1, 11, 2), (1, 5, 5)])
def test_a_share_of_the_run_is_rounded_up_to_whole_steps(ratio, total, steps):
    config = LrSchedulerConfig(lr_warmup_ratio=ratio, lr_decay_style="constant")
    rates = [learning_rate(config, 1.0, step, total) for step in range(1, total + 1)]
    assert rates == pytest.approx([min(1, step / steps) for step in range(1, total + 1)])
    assert StepSchedulerConfig(num_epochs=ratio).total_steps(total) == steps


def test_two_warm_ups_are_refused(job):
    assert "has both" in job.refusals(["lr_scheduler.lr_warmup_ratio=0.1 lr_scheduler.lr_warmup_steps=2"])[0]


def test_validating_and_saving_after_each_of_two_and_a_half_epochs(job):
    keys = "num_epochs=2.5", "val_every_steps=epoch", "ckpt_every_steps=epoch"
    validation = f"validation_dataset.path={job.folder}/rows.jsonl validation_dataset.limit=1"
    job.run(" ".join(f"step_scheduler.{key}" for key in keys) + f" {validation} checkpoint.keep_last=null")
    assert [line["step"] for line in job.metrics("val_loss")] == [3, 6, 8]
    assert job.checkpoint_names() == ["step_3", "step_6", "step_8"]


@pytest.mark.parametrize("target", [None, *WEIGHT_DECAYS, "torch.optim.Adamax"])
def test_the_printed_config_has_the_weight_decay_in_force(tmp_path, capsys, target):
    (file := tmp_path / "run.yaml").write_text("{model: {config: a}, dataset: {path: b}}")
    assert main(["config", "--config", str(file), *([f"optimizer._target_={target}"] if target else [])]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)["optimizer"]
    arguments = inspect.signature(pkgutil.resolve_name(shown["_target_"])).parameters
    assert shown["weight_decay"] == arguments["weight_decay"].default


@pytest.mark.parametrize(("keys", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_adamw_is_fused_unless_the_user_chose(keys, fused):
    optimizer = build_optimizer(OptimizerConfig(**keys), [torch.nn.Parameter(torch.ones(1))])
    assert optimizer.defaults["fused"] is fused


def test_a_bad_value_is_refused_before_anything_loads():
    with pytest.raises(UserError, match="beta"):
        check_optimizer(OptimizerConfig(betas=[2.0, 0.9]), CPU, is_sharded=False)
    with pytest.raises(UserError, match="overflow"):
        check_optimizer(OptimizerConfig(_target_="torch.optim.SGD", lr=1e39), CPU, is_sharded=False)


def test_an_optimizer_that_sees_whole_matrices_is_refused_only_when_they_are_sharded():
    adafactor = OptimizerConfig(_target_="torch.optim.Adafactor")
    check_optimizer(adafactor, CPU, is_sharded=False)
    check_optimizer(OptimizerConfig(), CPU, is_sharded=True)
    with pytest.raises(UserError, match="strategy=ddp"):
        check_optimizer(adafactor, CPU, is_sharded=True)


def only_for_matrices(params, lr, **_):
    return torch.optim.Muon(params, lr)


def test_an_optimizer_that_refuses_the_models_weights_is_the_users_to_change(job):
    with pytest.raises(UserError, match="only_for_matrices refuses"):
        job.trainer(f"optimizer._target_={__name__}.only_for_matrices")
