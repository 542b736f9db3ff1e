"""What follows from a config and its model. `train`, `plan` and `data` have to agree on it."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch

from meshtune.components.config.distributed import ParallelDims
from meshtune.components.config.schema import Config, ModelConfig, PeftConfig
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.corpus import Corpus, load_corpus
from meshtune.components.device.backends import has_bf16
from meshtune.components.errors import UserError
from meshtune.components.methods import method_class
from meshtune.components.model.balance import coefficient, for_inference
from meshtune.components.model.settings import check_positions_fit, dropout_settings, without_dropout
from meshtune.components.model.source import ModelSource

logger = logging.getLogger(__name__)


def corpus_of(config: Config, source: ModelSource) -> Corpus:
    sections = config.datasets, config.validation_datasets, config.packed_sequence
    return load_corpus(
        *sections,
        tokenizer=source.tokenizer,
        vocab_size=source.vocab_size,
        seed=config.seed,
        pairs=config.method.pairs,
    )


def compute_dtype(config: Config, device_type: str) -> torch.dtype:
    use_bf16 = config.precision == "bf16" or (config.precision == "auto" and device_type == "cuda")
    # `plan` may be asked about GPUs on a machine that has none.
    if use_bf16 and device_type == "cuda" and torch.cuda.is_available() and not has_bf16():
        use_bf16 = config.precision == "bf16"
        outcome = "precision=bf16 is emulated, and slower than fp32" if use_bf16 else "the run computes in fp32"
        logger.warning("The %s has no bf16, so %s.", torch.cuda.get_device_name(), outcome)
    return torch.bfloat16 if use_bf16 else torch.float32


def group_size(config: Config) -> int:
    """Samples per row of the data."""
    return 2 if config.method.pairs else 1


def dropouts(config: Config, source: ModelSource) -> list[str]:
    """Those that are on in training."""
    return [] if method_class(config.method).uses_scores else _dropouts_set(config, source)


def _dropouts_set(config: Config, source: ModelSource) -> list[str]:
    of_adapters = [f"peft.dropout={config.peft.dropout}"] if config.peft and config.peft.dropout else []
    return dropout_settings(source.config) + of_adapters


def as_trained(config: Config, source: ModelSource) -> tuple[ModelSource, PeftConfig | None]:
    """Scores are compared with each other and with the reference's, so a method that uses them has no dropout."""
    found = ", ".join(_dropouts_set(config, source))
    if found and not dropouts(config, source):
        logger.warning("Dropout is off (%s), because method %s needs scores without noise.", found, config.method.name)
        peft = config.peft and config.peft.model_copy(update={"dropout": 0})
        return replace(source, config=without_dropout(source.config)), peft
    return source, config.peft


def as_the_references(error: UserError) -> UserError:
    return UserError(f"method.reference: {str(error).removeprefix('model.pretrained_model_name_or_path: ')}")


def named_reference(
    config: Config, source: ModelSource, longest: int, commits: Mapping[str, str] | None = None
) -> ModelSource | None:
    """None where the reference is the model itself."""
    if not config.method.reference:
        return None
    keys = {"pretrained_model_name_or_path": config.method.reference, "trust_remote_code": source.trust_remote_code}
    try:
        reference = ModelSource.open(ModelConfig.model_validate(keys), commits)
        check_positions_fit(reference.config, longest)
    except UserError as error:
        raise as_the_references(error) from None
    ours: dict[str, int] = source.tokenizer.get_vocab() if source.tokenizer else {}
    theirs: dict[str, int] = reference.tokenizer.get_vocab() if reference.tokenizer else {}
    if theirs and (token := next((token for token in sorted(ours) if ours[token] != theirs.get(token)), None)):
        raise UserError(f"method.reference: its tokenizer differs from the model's, as in the token {token!r}.")
    if reference.vocab_size < (len(ours) or source.vocab_size):
        raise UserError(f"method.reference: its vocabulary of {reference.vocab_size} is smaller than the model's.")
    return replace(reference, config=for_inference(without_dropout(reference.config)))


def splitter_of(config: Config, source: ModelSource, dp_size: int, device_type: str, flat: bool) -> BatchSplitter:
    dims = ParallelDims(dp_size=dp_size, cp_size=config.distributed.cp_size, pp_size=config.distributed.pp_size)
    splitter = BatchSplitter.of(config.step_scheduler, config.packed_sequence.packed_sequence_size, dims, device_type)
    return replace(
        splitter,
        max_samples=splitter.max_samples * group_size(config),
        flat=flat,
        share_prefixes=not dropouts(config, source),
        whole_samples=bool(coefficient(source.config)),
    )
