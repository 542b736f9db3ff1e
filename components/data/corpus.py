"""All of a run's data: prepared, held out, packed and mixed."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import PLAIN_ROWS, RowKind
from meshtune.components.data.batching.global_batch import Mix, Part, permutation
from meshtune.components.data.batching.packing import pack
from meshtune.components.data.formats.converter import check_method
from meshtune.components.data.reading.own_code import call_target
from meshtune.components.data.reading.sources import find_source
from meshtune.components.data.tokenizing.prepare import Preparation
from meshtune.components.data.tokenizing.store import TokenStore
from meshtune.components.data.tokenizing.template_sources import find_chat_template
from meshtune.components.data.validation import fitted
from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Mix
    validation: Mix | None
    longest: int
    """Tokens in the longest sample of either, or in the longest that the run makes itself."""
    longest_joined: int
    """KTO puts any reply after any prompt, and cuts that to `dataset.max_length` and the model's positions."""
    chat_template: str | None
    """The template that the training data was rendered with, if any. Of a tokenizer's several, the default one."""
    stop_token_ids: tuple[int, ...]
    """The tokens that were trained as the end of a reply or document."""
    fingerprint: str
    """Changes exactly when the training samples, their order or their packs do."""
    validation_fingerprint: str
    kind: RowKind

    @property
    def parts(self) -> Mix:
        return (*self.train, *(self.validation or ()))


def load_corpus(
    train: Sequence[DatasetConfig],
    validation: Sequence[DatasetConfig],
    packing: PackedSequenceConfig,
    *,
    tokenizer: PreTrainedTokenizerBase | None,
    vocab_size: int,
    seed: int,
    kind: RowKind = PLAIN_ROWS,
    positions: int | None = None,
) -> Corpus:
    """Every rank calls this by itself and gets the same result. One process per node does the tokenising."""
    _check_roles(train, validation)
    pack_size, pairs = packing.packed_sequence_size, kind.pairs
    if pairs and pack_size:
        raise UserError("packed_sequence.packed_sequence_size does not apply to preference pairs. Remove it.")

    def preparation(config: DatasetConfig, section: str, inherited: str | None = None) -> Preparation:
        check_method(config, section, kind)
        length_key = f"{section}.max_length"
        if section == "dataset" and 0 < pack_size < config.max_length:
            config = config.model_copy(update={"max_length": pack_size})
            length_key = "packed_sequence.packed_sequence_size"
        template = find_chat_template(config.chat_template or inherited, tokenizer, f"{section}.chat_template")
        source = call_target(config, section, tokenizer, seed) if config.target else find_source(config, section)
        if section == "validation_dataset":
            config = fitted(config, source, train, kind)
        return Preparation(config, section, source, tokenizer, template, vocab_size, length_key, kind)

    # All paths are checked before the first long preparation starts.
    inherited = next((config.chat_template for config in train if config.chat_template), None)
    train_jobs = [preparation(config, "dataset") for config in train]
    validation_jobs = [preparation(config, "validation_dataset", inherited) for config in validation]

    parts, held_out, templates = [], [], set()
    for job in train_jobs:
        store, label = _open(job), job.source.label
        kept, held = _hold_out(store, job.config, seed, kind)
        part = _part(label, store, kept, pairs, job.config.shuffle)
        parts.append(_packed(part, pack_size, seed) if pack_size else part)
        if len(held):
            held_out.append(_part(f"{label} (held out)", store, held, pairs))
        if store.summary.used_chat_template:
            templates.add(
                job.chat_template.get("default") if isinstance(job.chat_template, dict) else job.chat_template
            )
    if len(templates) > 1:
        raise UserError("The mix uses several chat templates, but a model has one. Give all the same chat_template.")
    for job in validation_jobs:
        store = _open(job)
        held_out.append(_part(job.source.label, store, np.arange(len(store)), pairs))

    mix = _weighted(parts, [config.weight for config in train if config.weight is not None])
    if held_out:
        _report_overlap(mix, held_out)
    stores, limit = [part.store for part in (*mix, *held_out)], max(config.max_length for config in train)
    joined = max(one.summary.longest_prompt for one in stores) + max(one.summary.longest_reply for one in stores)
    joined = min(joined, limit, positions or limit)
    return Corpus(
        train=mix,
        validation=tuple(held_out) or None,
        longest=max(joined, *(int(store.lengths.max()) for store in stores)),
        longest_joined=joined,
        chat_template=next(iter(templates), None),
        stop_token_ids=tuple(sorted({token for part in mix for token in part.store.summary.stop_token_ids})),
        fingerprint=_fingerprint(mix, seed),
        validation_fingerprint=_fingerprint(tuple(held_out), seed),
        kind=kind,
    )


def _check_roles(train: Sequence[DatasetConfig], validation: Sequence[DatasetConfig]) -> None:
    if len({config.weight is None for config in train}) > 1:
        raise UserError("dataset.weight is set for only some datasets of the mix. Set it for all or for none.")
    for key in ("weight", "validation_share"):
        if any(getattr(config, key) for config in validation):
            raise UserError(f"validation_dataset.{key} applies only to training data. Remove it.")


def _open(job: Preparation) -> TokenStore:
    store = job.open()
    summary, label = store.summary, job.source.label
    how = " (detected)" if job.config.format == "auto" else ""
    if summary.format not in ("text", "tokenized", "megatron"):
        how += ", with the chat template" if summary.used_chat_template else ", joined without a chat template"
    given = (
        f"{len(store) // 2:,} pairs"
        if job.kind.pairs
        else f"{len(store):,} {'prompts' if job.kind.prompts else 'samples'}"
    )
    logger.info("%s: format %s%s; %s rows give %s.", label, summary.format, how, f"{summary.rows:,}", given)
    for remark in summary.remarks:
        logger.info("%s", remark)
    for warning in summary.warnings:
        logger.warning("%s", warning)
    for sentence in summary.sentences():
        logger.warning("%s: %s", label, sentence)
    return store


def _hold_out(
    store: TokenStore, config: DatasetConfig, seed: int, kind: RowKind
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The samples to train on, and those to validate on. The samples of one row stay together."""
    held = np.zeros(len(store), dtype=bool)
    if config.validation_share:
        rows = np.unique(store.rows)
        count = max(1, round(len(rows) * config.validation_share))
        held = np.isin(store.rows, rows[permutation(len(rows), seed, "hold out")[:count]])
        if not (store.lengths if kind.prompts else store.label_counts)[~held].any():
            raise UserError(f"dataset.validation_share leaves nothing of {config.origin} to train on. Lower it.")
    return np.flatnonzero(~held), np.flatnonzero(held)


def _part(label: str, store: TokenStore, samples: NDArray[np.int64], pairs: bool, shuffle: bool = False) -> Part:
    bounds = np.arange(0, len(samples) + 1, 2 if pairs else 1)
    return Part(label, store, samples, bounds, len(bounds) - 1, shuffle)


def _packed(part: Part, size: int, seed: int) -> Part:
    samples = part.samples[permutation(len(part.samples), seed, "pack")] if part.shuffle else part.samples
    lengths = part.store.lengths[samples]
    order, bounds = pack(lengths.tolist(), size)
    count = len(bounds) - 1
    logger.info(
        "%s: %s packs of %d tokens, %.1f%% full.", part.label, f"{count:,}", size, 100 * lengths.sum() / count / size
    )
    return replace(part, samples=samples[order], bounds=np.array(bounds), quota=count)


def _weighted(parts: list[Part], weights: list[float]) -> Mix:
    """An epoch is as long as all datasets together, and the weights share it out."""
    if len(weights) < 2:
        return tuple(parts)
    total = sum(part.num_units for part in parts)
    quotas = [max(1, round(total * (weight / sum(weights)))) for weight in weights]
    for part, quota in zip(parts, quotas, strict=True):
        logger.info(
            "%s: %.1f%% of the mix, %.2f passes per epoch.",
            part.label,
            100 * quota / sum(quotas),
            quota / part.num_units,
        )
    return tuple(replace(part, quota=quota) for part, quota in zip(parts, quotas, strict=True))


def _report_overlap(train: Mix, validation: Sequence[Part]) -> None:
    trained = np.concatenate([part.store.digests[part.samples] for part in train])
    seen = total = 0
    for part in validation:
        rows = part.store.rows[part.samples]
        with_new_tokens = rows[~np.isin(part.store.digests[part.samples], trained)]
        total += len(np.unique(rows))
        seen += len(np.unique(rows)) - len(np.unique(with_new_tokens))
    level = logging.WARNING if seen else logging.INFO
    logger.log(level, "%s of %s validation rows also occur in the training data.", f"{seen:,}", f"{total:,}")


def _fingerprint(mix: Mix, seed: int) -> str:
    digest = hashlib.sha256()
    for part in mix:
        digest.update(f"{part.store.summary.digest} {part.quota} {seed if part.shuffle else 'in order'}".encode())
        digest.update(part.samples.data)
        digest.update(part.bounds.data)
    return digest.hexdigest()
