"""Deciding where a run starts: afresh, from its newest whole checkpoint, or from one that the user names."""

import logging
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from meshtune.components.checkpoint.manifest import DamagedCheckpointError, Manifest
from meshtune.components.config.generation import EvaluationConfig
from meshtune.components.config.schema import ModelConfig, OptimizerConfig
from meshtune.components.config.tree import leaves
from meshtune.components.config.validation import validate
from meshtune.components.errors import UserError
from meshtune.components.optim.optimizer import toy_optimizer
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.run.folder import RunFolder, is_checkpoint

logger = logging.getLogger(__name__)

_MAKE_IT_ANOTHER_RUN = (
    "seed",
    "step_scheduler.global_batch_size",
    "peft",
    "quantization",
    "model.freeze",
    "model.new_tokens",
    "model.processor",
    "optimizer._target_",
    "method.name",
    "method.num_iterations",
)
_OF_REPLIES = ("generation.max_new_tokens", "generation.temperature", "generation.top_p")
_OF_THE_MEASURE = ("evaluation.limit", "evaluation.temperature", "evaluation.num_generations", _OF_REPLIES[0])
_CHANGE_THE_RESULT = (
    "optimizer",
    "param_groups",
    "lr_scheduler",
    "clip_grad_norm",
    "precision",
    "fp8",
    "qat",
    "model.router_bias_rate",
    "method",
    *_OF_REPLIES,
)
_SECOND_MODEL = ("method.reference", "method.teacher")  # It goes by its content, so that it may move.
_WAY_OUT = "Put that back to go on. For a new run, choose another output_dir or add --overwrite."


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


def manifest_so_far(places: list[RunFolder]) -> Manifest | None:
    """Of the newest checkpoint of the first folder that has one.

    The models are built before the ranks can agree on a checkpoint, and all of a run's say the same of them.
    """
    for folder in (folder for place in places for folder in (*place.saved_checkpoints(), place.path)):
        with suppress(DamagedCheckpointError):
            return Manifest.read(folder)
    return None


def commits_so_far(manifest: Manifest | None, model: ModelConfig) -> tuple[dict[str, str], dict[str, str]]:
    """The model's and the reference's hub commits."""
    if manifest is None:
        return {}, {}
    asks_for_another = model.revision not in (manifest.config["model"].get("revision"), None)
    return {} if asks_for_another else manifest.commits or {}, manifest.reference_commits


def find_start(run: RunFolder, current: Manifest, overwrite: bool, mesh: Mesh) -> Checkpoint | None:
    """`current` describes the run that is starting. Reads only, and gives every rank the same answer."""
    own = None if overwrite else newest_whole(run, mesh)
    start = own
    # A requeued job comes back with the same restore_from, and should keep the progress that it has made since.
    if current.restored_from and (own is None or own.manifest.restored_from != current.restored_from):
        start = open_checkpoint(Path(current.restored_from), mesh)
        if own is not None and own.manifest.run_id != start.manifest.run_id:
            raise UserError(f"{run.path} holds another run than checkpoint.restore_from. Choose another output_dir.")
    if own is None and not overwrite:
        _check_nothing_is_lost(run, current)
    if start is not None:
        _check_same_run(start, current)
        _check_validations_compare(start, current)
        _check_can_go_on(start, current, mesh.device)
    return start


def open_checkpoint(path: Path, mesh: Mesh) -> Checkpoint:
    """A checkpoint's folder, or a run's folder for its newest."""
    if found := newest_whole(RunFolder(path), mesh):
        return found
    if not is_checkpoint(path):
        raise UserError(f"{path} is no checkpoint. Name a run's output_dir, or its checkpoints/step_N.")
    return _verified(path, mesh)


def newest_whole(run: RunFolder, mesh: Mesh) -> Checkpoint | None:
    folders = mesh.share(run.saved_checkpoints())[0]
    for folder in folders:
        try:
            return _verified(folder, mesh)
        except DamagedCheckpointError as error:
            logger.warning("Skipping the checkpoint %s: %s.", folder.name, error)
    if folders:
        raise UserError(f"No checkpoint in {run.checkpoints} is whole. Restore one, or add --overwrite to start again.")
    return None


def _verified(folder: Path, mesh: Mesh) -> Checkpoint:
    """The ranks share the checking, and the verdict: one that took another checkpoint would train on mixed shards."""
    try:
        manifest = Manifest.read(folder)
        damage = manifest.damage(folder, mesh.rank, mesh.world_size)
    except PermissionError:  # It may well be whole, so it is not for skipping.
        raise
    except (DamagedCheckpointError, OSError) as error:
        damage = str(error)
    if damage := next(filter(None, mesh.share(damage)), None):
        raise DamagedCheckpointError(damage)
    return Checkpoint(folder, manifest)


def _check_nothing_is_lost(run: RunFolder, current: Manifest) -> None:
    results = run.results()
    if results == [run.metrics] and (saved := run.saved_config()) is not None:
        sections = ("model", "dataset", "packed_sequence", *_MAKE_IT_ANOTHER_RUN, *_CHANGE_THE_RESULT)
        if not _changes(saved, current.config, sections):
            logger.info("This run was cut off before its first checkpoint, so it starts again.")
            return
    if results:
        raise UserError(f"{results[0]} exists already. Choose another output_dir, or add --overwrite to replace it.")


def _check_same_run(start: Checkpoint, current: Manifest) -> None:
    before, now = start.manifest.config, current.config
    differences = _changes(before, now, _MAKE_IT_ANOTHER_RUN)
    # These go by content, so that files may move.
    if start.manifest.model_fingerprint != current.model_fingerprint:
        differences += _changes(before, now, ("model",)) or [_changed_files(current)]
    if not _has_the_same_data(start.manifest, current) and not differences:
        keys = ("dataset", "packed_sequence", "model.tokenizer", "model.eos_token")
        if _is_from_an_earlier_version(before) and not _changes(before, now, keys):
            raise UserError(
                f"{start.folder} is from an earlier meshtune, and the dataset's rows or their tokens have changed. "
                "If its files are as they were, this version corrects how they are read, and the run cannot go on "
                f"exactly. To keep its weights, run `meshtune export {start.folder} -o DIR` (for LoRA, with --merge) "
                "and start a new run from DIR. Or finish it with the earlier version, or start again with --overwrite."
            )
        differences += _changes(before, now, keys) or ["dataset: its rows or their tokens have changed"]
    if differences:
        next_stage = " To go on from its weights with another method, name its final/ as the new run's model."
        way_out = _WAY_OUT + next_stage * bool(_changes(before, now, ("method.name",)))
        raise UserError(f"{start.folder} belongs to a different run: {'; '.join(differences)}. {way_out}")


def _check_validations_compare(start: Checkpoint, current: Manifest) -> None:
    before, now = start.manifest.config, current.config
    has_other_data = start.manifest.validation_fingerprint != current.validation_fingerprint
    compares_losses = before["checkpoint"]["keep_best"] and now["checkpoint"]["keep_best"]
    if has_other_data and _is_from_an_earlier_version(before):
        change = (
            f"{start.folder} is from an earlier meshtune, and validation_dataset has changed or gives other tokens: "
            "this version reads it as it does dataset, with its corrections. The earlier val_loss is not comparable."
        )
        if compares_losses:
            raise UserError(
                f"{change} To go on, set checkpoint.keep_best=false. Or give --config the config.yaml in the run's "
                "folder, which keeps the keys that validation_dataset had."
            )
        logger.warning("%s", change)

    has_patience = (now.get("evaluation") or {}).get("patience")
    if (compares_losses or has_patience) and validate(before).has_validation_data:
        changes = [change for change in _changes(before, now, ("method",)) if not change.startswith(_SECOND_MODEL)]
        changes += _changes_of_the_measure(before, now) + ["validation_dataset has changed"] * has_other_data
        if changes:
            key = "checkpoint.keep_best" if compares_losses else "evaluation.patience"
            raise UserError(
                f"{'; '.join(changes)}, so {key} cannot compare validations, and the best step cannot be told any "
                f"more. {_WAY_OUT}"
            )


def _check_can_go_on(start: Checkpoint, current: Manifest, device: torch.device) -> None:
    before, now = start.manifest.config, current.config
    if start.manifest.step > current.total_steps:
        raise UserError(
            f"{start.folder} is past this run's last step, {current.total_steps}. Raise max_steps or num_epochs, or "
            "name an earlier checkpoint in checkpoint.restore_from. For a new run, choose another output_dir or add "
            "--overwrite."
        )

    differences = _changes(before, now, _CHANGE_THE_RESULT)
    if differences and start.manifest.step >= current.total_steps:
        raise UserError(f"The run in {start.folder} is finished, but {'; '.join(differences)}. {_WAY_OUT}")
    if differences:
        _check_optimizer_goes_on(start, current, device)
        logger.warning("Going on with other settings: %s.", "; ".join(differences))
    schedule = now["lr_scheduler"]
    follows_the_length = schedule["lr_decay_style"] != "constant" or schedule["lr_warmup_ratio"]
    follows_the_length = follows_the_length and schedule["lr_decay_steps"] is None
    if follows_the_length and start.manifest.step < current.total_steps != start.manifest.total_steps:
        logger.warning(
            "The run now has %d steps instead of %d, which changes the learning-rate schedule from here on.",
            current.total_steps,
            start.manifest.total_steps,
        )


def _has_the_same_data(before: Manifest, now: Manifest) -> bool:
    """Streams are compared as far as both runs have read them."""
    streams = zip(before.block_digests, now.block_digests, strict=False)
    agree = all(old[: len(new)] == new[: len(old)] for old, new in streams)
    return agree and before.data_fingerprint == now.data_fingerprint


def _changes_of_the_measure(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # A method that samples is validated on its replies, also without the section.
    if not (before.get("evaluation") and now.get("evaluation")) and not validate(now).row_kind.prompts:
        return []
    default = EvaluationConfig().model_dump(mode="json")
    old, new = (config | {"evaluation": config.get("evaluation") or default} for config in (before, now))
    return _changes(old, new, _OF_THE_MEASURE)


def _changed_files(current: Manifest) -> str:
    return "model: its files have changed" + " (model.revision can name the earlier commit)" * bool(current.base_commit)


def _check_optimizer_goes_on(start: Checkpoint, current: Manifest, device: torch.device) -> None:
    if not (differences := _changes(start.manifest.config, current.config, ("optimizer", "param_groups"))):
        return
    before, now = validate(start.manifest.config), validate(current.config)
    old, new = ([one.optimizer, *map(one.optimizer.with_group, one.param_groups)] for one in (before, now))
    # With other patterns, a weight may have moved from any group to any other.
    has_moved = [group.match for group in before.param_groups] != [group.match for group in now.param_groups]
    if not all(_state_fits(*pair, device) for pair in (product(old, new) if has_moved else zip(old, new, strict=True))):
        raise UserError(
            f"The optimizer's state in {start.folder} does not fit its arguments: {'; '.join(differences)}. {_WAY_OUT}"
        )


def _state_fits(old: OptimizerConfig, new: OptimizerConfig, device: torch.device) -> bool:
    """A new argument may need state that the old ones never kept, as `amsgrad` does. A toy weight shows it."""
    try:
        earlier = toy_optimizer(old, (8, 8), device)
        earlier.step()
    except Exception:  # Its arguments may suit only the device that it ran on.
        return True
    later = toy_optimizer(new, (8, 8), device)
    try:
        later.load_state_dict(later.state_dict() | {"state": earlier.state_dict()["state"]})
        later.step()
    except Exception:  # The target is the user's, and so is whatever it raises.
        return False
    return True


def _is_from_an_earlier_version(saved: dict[str, Any]) -> bool:
    """A saved config has every key that its version knew."""
    return dict(leaves(saved)).keys() < dict(leaves(validate(saved).model_dump(mode="json"))).keys()


def _changes(before: dict[str, Any], now: dict[str, Any], sections: tuple[str, ...]) -> list[str]:
    # Through the schema, a config that an earlier release saved gets the defaults of the keys added since.
    configs = validate(before).model_dump(mode="json"), now
    old, new = (
        {key: value for key, value in leaves(config) if value != {} and key != "param_groups"} for config in configs
    )
    return [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if any(f"{key}.".startswith(f"{section}.") for section in sections) and old.get(key) != new.get(key)
    ]
