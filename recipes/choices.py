"""What follows from a config and its model. `train`, `plan` and `data` have to agree on it."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.config.distributed import ParallelDims
from meshtune.components.config.method import reference_key
from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.config.schema import Config, ModelConfig, PeftConfig
from meshtune.components.config.validation import validate
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.corpus import Corpus, load_corpus
from meshtune.components.data.sample import Sample
from meshtune.components.device.backends import has_bf16
from meshtune.components.engine import image_trials
from meshtune.components.errors import UserError
from meshtune.components.methods import method_class
from meshtune.components.model.adapter_weights import continued, continued_rounding
from meshtune.components.model.balance import coefficient, for_inference
from meshtune.components.model.build import build_empty
from meshtune.components.model.new_tokens import token_count
from meshtune.components.model.settings import (
    check_positions_fit,
    dropout_settings,
    position_table_size,
    without_dropout,
    without_randomness,
)
from meshtune.components.model.source import ModelSource
from meshtune.components.model.tower import encoders, tower_owners
from meshtune.components.run.folder import model_facts
from meshtune.recipes.tokens import with_the_datas_tokens

logger = logging.getLogger(__name__)


def settled_by_the_model(config: Config, source: ModelSource, dtype: torch.dtype) -> tuple[Config, ModelSource]:
    """What is known before the data is read: the head, the adapter's structure and the rounding."""
    source = with_the_methods_head(config, source, dtype)
    return _with_the_runs_rounding(_with_the_adapters_structure(config, source), source)


def settled_by_the_data(
    config: Config, source: ModelSource, corpus: Corpus, earlier: Manifest | None = None, has_weights: bool = True
) -> tuple[Config, ModelSource]:
    """The tower and the vocabulary. `earlier` and `has_weights` are for the latter."""
    config, source = _with_the_datas_images(config, source, corpus)
    config, source = with_the_datas_tokens(config, source, corpus, earlier, has_weights)
    check_positions_fit(source.config, corpus.longest)
    return config, source


def corpus_of(config: Config, source: ModelSource) -> Corpus:
    sections = config.datasets, config.validation_datasets, config.packed_sequence
    kind, positions = config.row_kind, position_table_size(source.config)
    if config.model.processor:
        source.processor()  # So that a wrong setting is not blamed on a row.
    corpus = load_corpus(
        *sections,
        tokenizer=source.tokenizer,
        vocab_size=max(source.vocab_size, token_count(source.tokenizer)),
        seed=config.seed,
        kind=kind,
        positions=positions,
        units=_units_to_stream(config),
        image_support=source.image_support,
    )
    method_class(config.method).check_data(config.method, corpus)
    for key in ("val_every_steps", "ckpt_every_steps"):
        if getattr(config.step_scheduler, key) == "epoch" and not corpus.has_epochs:
            logger.warning("No epoch of the stream ends in this run, so give step_scheduler.%s a number of steps.", key)
    if not kind.prompts:
        return corpus
    if positions and corpus.longest >= positions:
        raise UserError(
            f"The model has {positions} positions, and a prompt of {corpus.longest} tokens leaves none for its reply. "
            f"Set dataset.max_length={positions - 1} or less, and the same for any validation_dataset."
        )
    longest = min(corpus.longest + config.generation.max_new_tokens, positions or math.inf)
    return replace(corpus, longest=int(longest))


def _with_the_datas_images(config: Config, source: ModelSource, corpus: Corpus) -> tuple[Config, ModelSource]:
    """What the run saves says that the model has its tower, and whether that is frozen."""
    source = source.for_images() if corpus.has_images else source
    changes: dict[str, object] = {"processor": (config.model.processor or {}) if source.has_tower else None}
    if corpus.has_images and config.model.freeze is None:
        model = build_empty(source)
        changes["freeze"] = tuple(f"^{re.escape(name)}\\." for name in encoders(model))
        if not any(part.store.summary.has_images for part in corpus.train):  # A projector would only decay.
            changes["freeze"] = (f"^({'|'.join(map(re.escape, tower_owners(model)))})(\\.|$)",)
    return config.model_copy(update={"model": config.model.model_copy(update=changes)}), source


def _units_to_stream(config: Config) -> int:
    scheduler = config.step_scheduler
    if not any(dataset.streaming for dataset in config.datasets):
        return 0
    if scheduler.max_steps is None:
        raise UserError("dataset.streaming reads as many rows as the run needs. Set step_scheduler.max_steps.")
    if scheduler.num_epochs and (scheduler.num_epochs < 1 or len(config.datasets) > 1):
        raise UserError("dataset.streaming leaves an epoch's length unknown. Set step_scheduler.num_epochs to null.")
    return math.ceil(scheduler.max_steps / _steps_per_batch(config)) * scheduler.global_batch_size


def batches_of(config: Config, corpus: Corpus) -> GlobalBatches:
    return GlobalBatches(corpus.train, config.step_scheduler.global_batch_size, config.seed, _steps_per_batch(config))


def _steps_per_batch(config: Config) -> int:
    return getattr(config.method, "num_iterations", 1)


def replies_per_prompt(config: Config) -> int:
    return getattr(config.method, "num_generations", 1)


def at_their_longest(config: Config, corpus: Corpus, samples: list[Sample]) -> list[Sample]:
    """For an estimate: a step's samples, if all its rollouts differ and none stops early."""
    if not corpus.kind.prompts:
        return samples
    rollouts = []
    for prompt, index in product(samples, range(replies_per_prompt(config))):
        reply = np.full(min(config.generation.max_new_tokens, corpus.longest - len(prompt)), index)
        rollouts.append(
            Sample(np.append(prompt.input_ids, reply), np.append(prompt.labels, reply), images=prompt.images)
        )
    return rollouts


def with_the_methods_head(config: Config, source: ModelSource, dtype: torch.dtype) -> ModelSource:
    return source.as_reward_model(dtype) if config.method.name == "reward" else source


def _with_the_adapters_structure(config: Config, source: ModelSource) -> Config:
    """A run that trains an adapter on has that adapter's `peft` section, also in what it saves."""
    if not (config.peft and source.adapter):
        return config
    peft = continued(config.peft, source, source.adapter)
    validate(config.model_copy(update={"peft": peft}).model_dump(mode="json"))  # Not every layout suits DoRA.
    return config.model_copy(update={"peft": peft})


def _with_the_runs_rounding(config: Config, source: ModelSource) -> tuple[Config, ModelSource]:
    """Adapters of a model that comes in NF4 train on it as it is, and what the run saves says so."""
    asked = config.quantization or QuantizationConfig(load_in_4bit=False)
    if config.peft and source.adapter and source.adapter.nf4:
        asked = continued_rounding(asked, source.adapter.nf4, source.adapter)
        config = config.model_copy(update={"quantization": asked})
    elif config.peft and (stored := source.stored_nf4):
        skipped = tuple(dict.fromkeys(stored.llm_int8_skip_modules + asked.llm_int8_skip_modules))
        kept = {"llm_int8_skip_modules": skipped, "reference_in_4bit": asked.reference_in_4bit}
        asked = (asked if asked.load_in_4bit else stored).model_copy(update=kept)
        config = config.model_copy(update={"quantization": asked})
    elif source.stored_as and not asked.load_in_4bit:
        logger.info("'%s' is stored in %s. It is dequantized as it loads.", source.name, source.stored_as.method)
    if asked.load_in_4bit and config.distributed.strategy == "megatron_fsdp":
        raise UserError("megatron_fsdp cannot hold weights in NF4. Use distributed.strategy=fsdp2.")
    rounding = next((section for section in (config.fp8, config.qat) if section.enabled), None)
    return config, replace(source, nf4=asked if asked.load_in_4bit else None, rounding=rounding)


def warn_of_lost_overrides(source: ModelSource) -> None:
    """peft's files have no place for them, so a later run would start from another model than the earlier one left."""
    earlier = model_facts(source.adapter.home.folder).get("overrides", {}) if source.adapter else {}
    if lost := [
        f"{key}={value}" for key, value in without_randomness(earlier).items() if source.definition.get(key) != value
    ]:
        logger.warning(
            "This run uses %s without the model.overrides that it was trained with: %s. Set them again, or `meshtune "
            "export --merge` it and name that.",
            *(source.adapter, ", ".join(lost)),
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
        return with_dropout_off(source, config.peft)
    return source, config.peft


def with_dropout_off(source: ModelSource, peft: PeftConfig | None) -> tuple[ModelSource, PeftConfig | None]:
    return replace(source, config=without_dropout(source.config)), peft and peft.without_dropout()


def as_frozen(source: ModelSource) -> ModelSource:
    """For a model that only scores or samples."""
    return replace(source, config=for_inference(without_dropout(source.config)))


@contextmanager
def _blaming(key: str, advice: str = "") -> Iterator[None]:
    """For a second model, which goes through the code of the `model` section."""
    try:
        yield
    except UserError as error:
        cause = str(error).removeprefix("model.pretrained_model_name_or_path: ")
        raise UserError(f"{key}: {cause}{advice}") from None


def blaming_the_reference(config: Config) -> AbstractContextManager[None]:
    return _blaming(reference_key(config.method))


def _is_classifier(source: ModelSource) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config.architectures or ())


def named_reference(
    config: Config,
    source: ModelSource,
    corpus: Corpus,
    commits: Mapping[str, str] | None = None,
    default: ModelConfig | None = None,
) -> ModelSource | None:
    """The teacher, or the reference where that is not the model itself."""
    keys = {
        "pretrained_model_name_or_path": config.method.reference,
        "trust_remote_code": source.trust_remote_code,
        "processor": config.model.processor if source.images else None,
    }
    if not (section := ModelConfig.model_validate(keys) if config.method.reference else default):
        return None
    with blaming_the_reference(config):
        reference = _with_the_new_tokens(ModelSource.open(section, commits), source, reference_key(config.method))
        if _is_classifier(reference):
            raise UserError("it is a classifier or a reward model, which predicts no tokens. Name a language model.")
        check_positions_fit(reference.config, corpus.longest)
        if source.images:
            reference = reference.for_images()
            trials = (image_trials.samples(source, one.processor()) for one in (source, reference))
            if not all(np.array_equal(a.input_ids, b.input_ids) for a, b in zip(*trials, strict=True)):
                raise UserError("its processor gives an image other tokens than the model's. Name one that agrees.")
        ours, theirs = source.vocabulary, reference.vocabulary
        # A reference only reads the model's tokens, but a teacher also gives weight to its own.
        tokens = ours | theirs if config.method.name == "distill" else ours
        differing = [token for token in tokens if ours.get(token) != theirs.get(token)] if ours and theirs else []
        if token := min(differing, default=None):
            ids = [f"id {known[token]}" if token in known else "no id" for known in (theirs, ours)]
            raise UserError(
                f"its tokenizer differs from the model's: it has {ids[0]} for the token {token!r}, and the model has "
                f"{ids[1]}. Name a model with the same tokenizer."
            )
        needed = 1 + max([*ours.values(), *(part.store.largest_token for part in corpus.parts)])
        if reference.vocab_size < min(needed, source.vocab_size):
            raise UserError(f"its vocabulary of {reference.vocab_size} is smaller than the model's.")
    if ours and not theirs:
        logger.warning("%s has no tokenizer, so it is taken to use the model's.", reference_key(config.method))
    if not config.method.reference:  # It is the model as the run starts.
        reference = _with_the_runs_rounding(config, reference)[1]
    elif config.quantization and config.quantization.reference_in_4bit:
        reference = replace(reference, nf4=config.quantization)
    return as_frozen(reference)


def _with_the_new_tokens(other: ModelSource, source: ModelSource, key: str) -> ModelSource:
    """If they are all that it lacks, it gets them as the model did."""
    known = min(token_count(other.tokenizer) or other.vocab_size, other.vocab_size)
    if known not in source.new_rows or not other.vocabulary.items() <= source.vocabulary.items():
        return other
    logger.warning("%s has never seen the model's new tokens. Its rows for them are the mean of its others.", key)
    new = range(min(known, other.stored_rows), source.new_rows.stop)
    other = replace(other, new_rows=new, tokenizer=other.tokenizer and source.tokenizer)
    return other.resized(max(other.vocab_size, new.stop))


def splitter_of(config: Config, source: ModelSource, dp_size: int, device_type: str, flat: bool) -> BatchSplitter:
    dims = ParallelDims(dp_size=dp_size, cp_size=config.distributed.cp_size, pp_size=config.distributed.pp_size)
    splitter = BatchSplitter.of(config.step_scheduler, config.packed_sequence.packed_sequence_size, dims, device_type)
    return replace(
        splitter,
        max_samples=splitter.max_samples * group_size(config),
        flat=flat,
        # FP8 would round the sum of the samples' gradients in a shared prefix, and not each one's.
        share_prefixes=not (dropouts(config, source) or config.fp8.enabled),
        whole_samples=bool(coefficient(source.config) or config.model.router_bias_rate),
    )


def reward_model(name: str, key: str, config: Config, dtype: torch.dtype) -> ModelSource:
    keys = {"pretrained_model_name_or_path": name, "trust_remote_code": config.model.trust_remote_code}
    with _blaming(key, " A function of your own is written file.py:name."):
        source = ModelSource.open(ModelConfig.model_validate(keys))
    if not _is_classifier(source) or source.config.num_labels != 1:
        raise UserError(f"{key}: {name} gives no single score. Name a model such as method.name: reward trains.")
    return as_frozen(source).as_reward_model(dtype)
