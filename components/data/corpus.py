"""All of a run's data: prepared, held out, packed and mixed."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import PLAIN_ROWS, RowKind
from meshtune.components.data.batching.global_batch import Mix, Part, permutation
from meshtune.components.data.batching.units import digest_of, packed, part_of, streamed, unit_lengths
from meshtune.components.data.formats.converter import check_method
from meshtune.components.data.images import TEXT_ONLY, ImageSupport
from meshtune.components.data.reading.own_code import call_target
from meshtune.components.data.reading.sources import find_source
from meshtune.components.data.tokenizing.blocks import ROWS_TO_HOLD_OUT_FROM, Demand
from meshtune.components.data.tokenizing.chat_template import Templates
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
    templates: Templates | None
    """What the training data was rendered with, if anything. A tokenizer may have several, by name."""
    stop_token_ids: tuple[int, ...]
    """The tokens that were trained as the end of a reply or document."""
    fingerprint: str
    """Changes exactly when the training samples, their order or their packs do. Of a stream, its first block."""
    validation_fingerprint: str
    kind: RowKind

    @property
    def chat_template(self) -> str | None:
        return _default(self.templates)

    @property
    def has_epochs(self) -> bool:
        """Not with a stream whose end is unknown, or in a mix with one."""
        return not any(part.share or part.store.summary.is_partial for part in self.train)

    @property
    def has_images(self) -> bool:
        return any(part.store.summary.has_images for part in self.parts)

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
    units: int = 1,
    image_support: ImageSupport = TEXT_ONLY,
) -> Corpus:
    """Every rank calls this by itself and gets the same result. One process per node does the tokenising.

    `units` is how many samples, pairs or packs the whole run takes, and so how far streams are read.
    """
    _check_roles(train, validation)
    pack_size, pairs = packing.packed_sequence_size, kind.pairs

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
        return Preparation(config, section, source, tokenizer, template, vocab_size, length_key, kind, image_support)

    # All paths are checked before the first long preparation starts.
    inherited = next((config.chat_template for config in train if config.chat_template), None)
    train_jobs = list(_as_streams([preparation(config, "dataset") for config in train], units, pack_size, seed))
    validation_jobs = [preparation(config, "validation_dataset", inherited) for config in validation]

    opened = _open_alike([*train_jobs, *validation_jobs])
    parts, held_out, templates = [], [], {}
    for job, store in opened[: len(train_jobs)]:
        _describe(job, store)
        kept, held = _hold_out(store, job.config, seed, kind)
        parts.append(_train_part(job, store, kept, pack_size, seed))
        if len(held):
            held_out.append(_held_out_part(job, store, held))
        if store.summary.used_chat_template:
            templates[_default(job.chat_template)] = job.chat_template
    if len(templates) > 1:
        raise UserError("The mix uses several chat templates, but a model has one. Give all the same chat_template.")
    for job, store in opened[len(train_jobs) :]:
        _describe(job, store)
        held_out.append(part_of(job.source.label, store, np.arange(len(store)), pairs))

    if len(train) > 1 and any(config.streaming for config in train):
        mix = _interleaved(parts, train, units)
    else:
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
        templates=next(iter(templates.values()), None),
        stop_token_ids=tuple(sorted({token for part in mix for token in part.store.summary.stop_token_ids})),
        fingerprint=_fingerprint(mix, seed),
        validation_fingerprint=_fingerprint(tuple(held_out), seed),
        kind=kind,
    )


def _default(templates: Templates | None) -> str | None:
    return templates.get("default") if isinstance(templates, dict) else templates


def _check_roles(train: Sequence[DatasetConfig], validation: Sequence[DatasetConfig]) -> None:
    if len({config.weight is None for config in train}) > 1:
        raise UserError("dataset.weight is set for only some datasets of the mix. Set it for all or for none.")
    if len(train) > 1 and train[0].weight is None and any(config.streaming for config in train):
        raise UserError("dataset.streaming leaves a dataset's size unknown, so a mix needs a weight for each dataset.")
    for key in ("weight", "validation_share"):
        if any(getattr(config, key) for config in validation):
            raise UserError(f"validation_dataset.{key} applies only to training data. Remove it.")


def _open_alike(jobs: list[Preparation]) -> list[tuple[Preparation, TokenStore]]:
    """An image in any dataset gives the model its tower, and that changes how the others' chats are written."""
    opened = [(job, job.open()) for job in jobs]
    if any(store.summary.has_images for _, store in opened):
        for place, (job, store) in enumerate(opened):
            if not (store.summary.has_images or job.image_support.has_tower):
                opened[place] = job, replace(job, image_support=job.image_support.with_tower()).open()
    return opened


def _describe(job: Preparation, store: TokenStore) -> None:
    summary, label = store.summary, job.source.label
    how = " (detected)" if job.config.format == "auto" else ""
    if summary.format not in ("text", "tokenized", "megatron"):
        how += ", with the chat template" if summary.used_chat_template else ", joined without a chat template"
    given = (
        f"{len(store) // 2:,} pairs"
        if job.kind.pairs
        else f"{len(store):,} {'prompts' if job.kind.prompts else 'samples'}"
    )
    first = "the stream's first " if summary.is_partial else "all of the stream's " if job.demand else ""
    logger.info("%s: format %s%s; %s rows give %s.", label, summary.format, how, f"{first}{summary.rows:,}", given)
    for remark in summary.remarks:
        logger.info("%s", remark)
    for warning in summary.warnings:
        logger.warning("%s", warning)
    for sentence in summary.sentences():
        logger.warning("%s: %s", label, sentence)


def _hold_out(
    store: TokenStore, config: DatasetConfig, seed: int, kind: RowKind
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The samples to train on, and those to validate on. The samples of one row stay together."""
    held = np.zeros(len(store), dtype=bool)
    if config.validation_share:
        rows = np.unique(store.rows)
        if config.streaming:  # However long the run is, it validates on the same rows.
            rows = rows[rows < ROWS_TO_HOLD_OUT_FROM]
        count = max(1, round(len(rows) * config.validation_share))
        held = np.isin(store.rows, rows[permutation(len(rows), seed, "hold out")[:count]])
        if not (store.lengths if kind.prompts else store.label_counts)[~held].any():
            raise UserError(f"dataset.validation_share leaves nothing of {config.origin} to train on. Lower it.")
    return np.flatnonzero(~held), np.flatnonzero(held)


def _train_part(job: Preparation, store: TokenStore, samples: NDArray[np.int64], pack_size: int, seed: int) -> Part:
    part = whole = part_of(job.source.label, store, samples, job.kind.pairs, job.config.shuffle)
    if job.demand:
        part = streamed(part, job.kind.pairs, pack_size, seed)
    elif pack_size:
        part = packed(part, pack_size, seed)
    if pack_size:
        full = 100 * np.minimum(unit_lengths(whole), pack_size).sum() / part.num_units / pack_size
        logger.info("%s: %s packs of %d tokens, %.1f%% full.", part.label, f"{part.num_units:,}", pack_size, full)
    return part


def _held_out_part(job: Preparation, store: TokenStore, samples: NDArray[np.int64]) -> Part:
    part = part_of(f"{job.source.label} (held out)", store, samples, job.kind.pairs)
    if not job.demand:
        return part
    rows, tokens = [block for block in store.summary.blocks if block[0] <= ROWS_TO_HOLD_OUT_FROM][-1]
    logger.info("%s: %s of the stream's first %s rows.", part.label, f"{len(set(store.rows[samples])):,}", f"{rows:,}")
    return replace(part, block_digests=(digest_of(tokens, part),))


def _as_streams(jobs: list[Preparation], units: int, pack_size: int, seed: int) -> Iterator[Preparation]:
    for job, (_, quota) in zip(jobs, _shares_of_a_run([job.config for job in jobs], units), strict=True):
        config, source = job.config, job.source
        if config.streaming:
            if config.shuffle and config.limit is None:
                source = replace(source, shard_order=tuple(permutation(source.num_shards, seed, "shards").tolist()))
            demand = Demand(quota, pack_size, ROWS_TO_HOLD_OUT_FROM if config.validation_share else 0)
            job = replace(job, source=source, demand=demand)
        yield job


def _shares_of_a_run(train: Sequence[DatasetConfig], units: int) -> list[tuple[float, int]]:
    """Each dataset's share, and no fewer units than it has among the run's, however the shares round."""
    weights = [config.weight or 1 for config in train]
    return [(weight / sum(weights), math.ceil((units + len(train)) * weight / sum(weights))) for weight in weights]


def _interleaved(parts: list[Part], train: Sequence[DatasetConfig], units: int) -> Mix:
    mix = []
    for part, (share, quota) in zip(parts, _shares_of_a_run(train, units), strict=True):
        passes = "" if part.store.summary.is_partial else f", {share * units / part.num_units:.2f} passes in this run"
        logger.info("%s: %.1f%% of the mix%s.", part.label, 100 * share, passes)
        mix.append(replace(part, share=share, quota=quota))
    return tuple(mix)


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
        order = seed if part.shuffle else "in order"
        if part.block_digests:
            digest.update(f"{part.block_digests[0]} {part.share} {order}".encode())
            continue
        digest.update(f"{part.store.summary.digest} {part.share or part.quota} {order}".encode())
        digest.update(part.samples.data)
        digest.update(part.bounds.data)
    return digest.hexdigest()
