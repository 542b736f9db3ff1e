"""`meshtune evaluate`: one validation of a config, on any model. It writes no files."""

import logging
from typing import Any

from meshtune.components.checkpoint import state
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.storage import Reader
from meshtune.components.config.generation import EvaluationConfig
from meshtune.components.config.schema import Config, ModelConfig
from meshtune.components.config.validation import validate
from meshtune.components.errors import UserError
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import fingerprint
from meshtune.recipes.choices import with_the_methods_head
from meshtune.recipes.finished_run import TrainedModel, started_from, weights_at
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)


def evaluate(model: str, config: Config) -> dict[str, float]:
    """The config's own model is needed only as the default reference of a method that has one."""
    if not config.has_validation_data:
        raise UserError("The config has no validation data. Name a file, as in validation_dataset.path=test.jsonl.")
    changes: dict[str, Any] = {"evaluation": config.evaluation or EvaluationConfig(), "peft": None}
    trained, checkpoint, manifest = TrainedModel.find(model), None, None
    if trained and trained.has_checkpoint:  # It has the weights that the run measured. final/ may hold them rounded.
        checkpoint, manifest = trained.checkpoint
        logger.info("Evaluating %s.", checkpoint)
        changes |= _as_saved(manifest, config)
    else:
        changes["model"] = _section_for(model, trained, config.model)
    source = ModelSource.open(changes["model"], manifest.commits if manifest else None)
    trainer = Trainer(config.model_copy(update=changes), source, start=config.model, earlier=manifest)
    if manifest and trainer.source.has_tower and with_the_methods_head(config, source, trainer.dtype).drops_tower:
        raise UserError(f"{checkpoint} is of the model without its vision tower, so it takes no images.")
    if manifest and fingerprint(trainer.source) != manifest.model_fingerprint:
        raise UserError(f"{checkpoint} is not of '{source.name}' as that is now, or is of another kind of method.")
    trainer.engine.load_initial_weights(manifest.config["seed"] if manifest else config.seed)
    trainer.load_reference()
    if checkpoint:
        state.restore_weights(trainer.engine.sharder, Reader(checkpoint))
    return {f"val_{name}": value for name, value in trainer.validate(manifest.step if manifest else 0).items()}


def _as_saved(manifest: Manifest, config: Config) -> dict[str, Any]:
    saved = validate(manifest.config)
    model = ModelConfig.model_validate(started_from(manifest) | {"trust_remote_code": config.model.trust_remote_code})
    return {"model": model, "peft": saved.peft, "quantization": saved.quantization}


def _section_for(model: str, trained: TrainedModel | None, configured: ModelConfig) -> ModelConfig:
    if model == configured.pretrained_model_name_or_path:
        return configured
    kept = configured.model_dump(include={"tokenizer", "new_tokens", "eos_token", "pad_token", "trust_remote_code"})
    if trained and trained.folder:
        return trained.section(trained.folder, None, configured.trust_remote_code).model_copy(update=kept)
    return ModelConfig(**weights_at(model), **kept, processor=configured.processor)
