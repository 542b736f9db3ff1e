"""Automodel's sections for the loop: seed, steps, loss, optimizer, schedule, checkpoints, trackers and Slurm."""

from meshtune.components.config.schema import DEFAULT_OPTIMIZER, WEIGHT_DECAYS
from meshtune.components.config.section import Section
from meshtune.components.config.slurm import SlurmConfig
from meshtune.components.config.switching.account import times
from meshtune.components.config.switching.automodel.dialect import PACKAGE, SECRETS
from meshtune.components.config.switching.automodel.rewrite import Rewrite
from meshtune.components.config.trackers import MlflowConfig, WandbConfig
from meshtune.components.config.tree import listed

_LOSSES = ("MaskedCrossEntropy", "FusedLinearCrossEntropy", "TEParallelCrossEntropy", "ChunkedCrossEntropy")
_CHECKPOINT_TUNING = (
    *("model_save_format", "save_consolidated", "model_cache_dir", "model_repo_id", "is_peft", "best_metric_key"),
    *("is_async", "wait_for_staging", "cpu_offload", "staging_dir", "allow_legacy_pickle_restore", "v4_compatible"),
    *("single_rank_consolidation", "consolidation_timeout_minutes", "load_base_model", "dequantize_base_checkpoint"),
)


def translate_training(root: Rewrite) -> None:
    rng = root.take_section("rng")
    rng.move("seed", "seed", into=root)
    rng.skip("_target_", "ranked")
    rng.refuse_the_rest()

    _translate_steps(root.section("step_scheduler"))
    _translate_loss(root.take_section("loss_fn"))
    _translate_optimizer(root.section("optimizer"))
    _translate_schedule(root)
    _translate_groups(root)
    _translate_checkpoint(root)
    clipping = root.section("clip_grad_norm")
    if not clipping.is_overridden("max_norm"):
        clipping.drop_nulls()
    _translate_services(root)


def _translate_steps(steps: Rewrite) -> None:
    steps.default("num_epochs", 10)
    steps.default("ckpt_every_steps", 100)
    if "token_budget" not in steps:
        steps.default("local_batch_size", 1)
    steps.forbid("start_step", "start at a later step, except from a checkpoint", harmless=[0])
    steps.forbid("start_epoch", "start at a later epoch, except from a checkpoint", harmless=[0])
    steps.skip("gc_every_steps", "log_remote_every_steps", "loss_average_window_steps")
    steps.skip("save_checkpoint_every_epoch", "preemption_signal")
    steps.drop_nulls()


def _translate_loss(loss: Rewrite) -> None:
    if "_target_" in loss and str(loss.get("_target_")).rpartition(".")[2] not in _LOSSES:
        loss.refuse("_target_", f"meshtune trains the next token's cross-entropy, and has no {loss.get('_target_')}")
        return
    loss.forbid("ignore_index", "other ignored label than -100", harmless=[-100])
    loss.forbid("reduction", "other loss than the mean over a batch's label tokens", harmless=["sum"])
    loss.forbid("logit_softcapping", "soft cap but the model's own", harmless=[0])
    loss.skip("_target_", "fp32_upcast", "chunk_len", "compile")
    loss.refuse_the_rest()


def _translate_optimizer(optimizer: Rewrite) -> None:
    target = str(optimizer.get("_target_", ""))
    if target.startswith(("transformer_engine.", "apex.")) and target.endswith(".FusedAdam"):
        target = "torch.optim.AdamW" if optimizer.take("adam_w_mode", True) else "torch.optim.Adam"
        optimizer.values["_target_"] = target
        optimizer.account.changes.append(f"optimizer._target_: FusedAdam -> {target}, which is fused too")
        optimizer.default("weight_decay", 0)
        optimizer.forbid("bias_correction", "Adam without bias correction", harmless=[True])
        optimizer.skip("master_weights", "master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
        optimizer.skip("store_param_remainders", "set_grad_none", "use_decoupled_grad")
    elif target.startswith(PACKAGE):
        optimizer.refuse("_target_", f"meshtune has no {target}. Name a torch.optim.Optimizer")
    if target in ("torch.optim.Adam", "torch.optim.AdamW", "torch.optim.SGD"):
        optimizer.default("lr", 1e-3)


def _translate_schedule(root: Rewrite) -> None:
    is_absent = not root.get("lr_scheduler")
    schedule, optimizer = root.section("lr_scheduler"), root.section("optimizer")
    if is_absent:
        schedule.default("lr_decay_style", "constant")
        return
    schedule.drop_nulls()
    if schedule.get("lr_decay_style") == "WSD":
        schedule.values["lr_decay_style"] = "wsd"
    schedule.forbid("lr_wsd_decay_style", "other decay after the stable phase than a linear one", harmless=["linear"])
    schedule.forbid("wd_incr_style", "schedule for weight decay", harmless=["constant"])
    schedule.skip("start_wd", "wd_incr_steps", "use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    schedule.default("lr_warmup_steps", "auto")
    if isinstance(rate := optimizer.get("lr"), int | float):
        schedule.default("init_lr", times(rate, 0.1))
        schedule.default("min_lr", times(rate, 0.01))
    # The schedule writes these over the optimizer's own at every step.
    for key, argument in (("max_lr", "lr"), ("end_wd", "weight_decay")):
        if key in schedule and not optimizer.is_overridden(argument):
            optimizer.take(argument)
        schedule.move(key, argument, into=optimizer)


def _translate_groups(root: Rewrite) -> None:
    """Automodel's groups have multiples of the optimizer's values, which the schedule has settled by now."""
    optimizer, key = root.section("optimizer"), "param_group_overrides"
    groups, usual_decay = [], WEIGHT_DECAYS.get(str(optimizer.get("_target_", DEFAULT_OPTIMIZER)))
    for index, values in enumerate(listed(optimizer.take(key, []))):
        entry = Rewrite(values, optimizer.name(f"{key}.{index}"), root.account)
        group = {"match": entry.take("pattern")}
        for name, ours, usual in (("lr_mult", "lr", None), ("wd_mult", "weight_decay", usual_decay)):
            factor, base = entry.take(name, 1), optimizer.get(ours, usual)
            if not all(isinstance(number, int | float) for number in (factor, base)):
                entry.refuse(name, f"needs a number here, and one in optimizer.{ours}")
            elif factor != 1:
                group[ours] = times(base, factor)
        entry.refuse_the_rest()
        groups.append(group)
    if groups:
        root.put("param_groups", groups, optimizer.name(key))


def _translate_checkpoint(root: Rewrite) -> None:
    checkpoint = root.section("checkpoint")
    checkpoint.move("checkpoint_dir", "output_dir", into=root)
    checkpoint.move("max_recent_checkpoints", "keep_last")
    if str(checkpoint.get("restore_from")).upper() == "LATEST":
        checkpoint.skip("restore_from")
    checkpoint.skip(*_CHECKPOINT_TUNING)
    checkpoint.drop_nulls()
    checkpoint.default("keep_last", None)


def _translate_services(root: Rewrite) -> None:
    """No key of these changes the result, and Automodel hands any that it does not know to the service's client."""
    sections: dict[str, type[Section]] = {"wandb": WandbConfig, "mlflow": MlflowConfig, "slurm": SlurmConfig}
    for name, ours in sections.items():
        if name not in root:
            continue
        keys = root.section(name)
        keys.values.update({key: None for key, value in keys.values.items() if value == ""})
        if name == "wandb":
            keys.move("save_dir", "dir")
            keys.default("project", "automodel")
        if name == "slurm":
            _translate_slurm(keys)
        keys.skip(*(key for key in list(keys.values) if key not in ours.model_fields))
        keys.drop_nulls()


def _translate_slurm(slurm: Rewrite) -> None:
    for key in SECRETS:
        slurm.waive(key, "no secret is written into a script. Export it in the shell that submits")
    if "gpus_per_node" not in slurm:
        slurm.default("ntasks_per_node", 8)
    if isinstance(mounts := slurm.get("extra_mounts"), list):
        slurm.values["extra_mounts"] = [
            f"{mount.get('source')}:{mount.get('dest')}" if isinstance(mount, dict) else mount for mount in mounts
        ]
