"""One dataset, from its config to a token store: read, convert, tokenise, fit, and count what is left out."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from meshtune.components.checksums import file_digest
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data.formats.converter import Converter
from meshtune.components.data.formats.examples import Chat
from meshtune.components.data.formats.misfit import needs_pairs
from meshtune.components.data.images import ImageSupport
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.rows import BrokenRow, Row, excerpt
from meshtune.components.data.reading.sources import Source
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.blocks import Demand, block_sizes
from meshtune.components.data.tokenizing.cache import cached, file_stamp
from meshtune.components.data.tokenizing.chat_template import Templates
from meshtune.components.data.tokenizing.encoder import tokenizer_digest
from meshtune.components.data.tokenizing.fitting import check_vocabulary, cut, split_document
from meshtune.components.data.tokenizing.image_files import check_stamps
from meshtune.components.data.tokenizing.labelling import Draft, Labeller, align_replies
from meshtune.components.data.tokenizing.megatron import open_megatron
from meshtune.components.data.tokenizing.placeholders import Placeholders
from meshtune.components.data.tokenizing.store import StoreWriter, TokenStore, write_store
from meshtune.components.errors import UserError

_CHARACTERS_PER_BATCH = 500_000
# After a broken row, this much more is read, to tell a stray fault from one that most rows have.
_SURVEY_ROWS, _SURVEY_SECONDS = 100, 1
# These act on finished samples, or have been resolved. Any other key, also a future one, is part of the cache key.
_NOT_IN_KEY = {"path", "chat_template", "shuffle", "weight", "validation_share"}
_NEED_COLUMNS = ("system", "prompt", "completion", "text", "messages", "image")
_HAS_IMAGES = "has_images"


@dataclass(frozen=True)
class Preparation:
    """Everything that a dataset's samples depend on."""

    config: DatasetConfig
    section: str
    source: Source
    tokenizer: PreTrainedTokenizerBase | None
    chat_template: Templates | None
    vocab_size: int
    length_key: str
    """The key that `config.max_length` came from, to name it in messages."""
    kind: RowKind
    image_support: ImageSupport
    demand: Demand | None = None
    """Without one, all rows are read."""

    def open(self) -> TokenStore:
        wanted, found = self.config.format, self.source.is_megatron
        if wanted != "auto" and (wanted == "megatron") != found:
            kind = "is" if found else "is not"
            raise UserError(f"{self.section}.format is {wanted}, but {self.config.path} {kind} a .bin and .idx pair.")
        if found:
            self._check_megatron()
            return open_megatron(self.source, self.config, self.vocab_size)

        contents = self._contents()

        def build(folder: Path, placeholders: Placeholders | None = None) -> None:
            try:
                with write_store(folder) as writer:
                    _Build(self, writer, placeholders).run()
            except _MetAnImage:
                (folder / _HAS_IMAGES).touch()
            if placeholders:
                placeholders.files.write_stamps(folder)
            if self._contents() != contents:
                raise UserError(f"{self.config.path} changed while it was being read. Run again when it is complete.")

        options = self.config.model_dump(exclude=_NOT_IN_KEY) | {"kind": self.kind}
        options |= {"demand": self.demand, "shards": self.source.shard_order}
        tokenizer = None if self.tokenizer is None else tokenizer_digest(self.tokenizer)
        wording = [self.section, self.length_key, self.source.label]  # Stored origins and notes hold these.
        key = [contents, options, tokenizer, self.chat_template, self.vocab_size, wording]
        key.append(self.image_support.has_tower)
        if (store := cached(key, build, _unless_it_has_images)) is not None:
            return store
        # Only now is the processor loaded, and only now does it matter where the files are.
        placeholders = Placeholders(self.image_support, self.config, self.section)
        key += [placeholders.digest, self._folders()]
        return cached(key, partial(build, placeholders=placeholders), _if_images_are_unchanged)

    def _check_megatron(self) -> None:
        if not self.kind.is_plain:
            need = "The method needs prompts." if self.kind.prompts else "KTO needs replies with a label."
            need = needs_pairs(self.section) if self.kind.pairs else need
            raise UserError(f"{self.config.path} is Megatron data, which holds documents. {need}")
        if self.config.streaming:
            raise UserError(f"{self.section}.streaming does nothing for Megatron data, which is mapped. Remove it.")
        if templates := [key for key in _NEED_COLUMNS if getattr(self.config, key)]:
            raise UserError(f"{self.section}.{templates[0]} is set, but Megatron data has no columns. Remove it.")

    def _folders(self) -> list[str]:
        """Where the paths of images start."""
        if self.config.image_folder:
            return [str(Path(self.config.image_folder).absolute())]
        is_local = self.source.dataset is None and not any(file.url for file in self.source.files)
        return [str(file.path.absolute().parent) for file in self.source.files] if is_local else [str(Path.cwd())]

    def _contents(self) -> list[Any]:
        if self.source.version is not None:
            return [self.source.version]
        try:
            if self.config.streaming:
                return [(file.name, str(file.path.resolve()), file_stamp(file.path)) for file in self.source.files]
            return [(file.name, file_digest(file.path)) for file in self.source.files]
        except OSError as error:
            raise UserError(f"{self.section}.path: {error.filename} cannot be read: {error.strerror}.") from None


class _MetAnImage(Exception):
    """Such data depends on more than text does, so it is prepared under a key of its own."""


def _unless_it_has_images(folder: Path) -> TokenStore | None:
    return None if (folder / _HAS_IMAGES).exists() else TokenStore(folder)


def _if_images_are_unchanged(folder: Path) -> TokenStore:
    check_stamps(folder)
    return TokenStore(folder)


class _Fault(NamedTuple):
    message: str
    rows_read: int
    time: float


class _Place(NamedTuple):
    """What a row's samples have in common."""

    row: int
    origin: str
    rating: float
    kept: str


class _Build:
    def __init__(self, job: Preparation, writer: StoreWriter, placeholders: Placeholders | None) -> None:
        self._job, self._config, self._placeholders = job, job.config, placeholders
        self._writer, self._summary = writer, writer.summary
        self._converter = Converter(job.config, job.section, job.kind)
        self._first_fault: _Fault | None = None
        self._units = self._tokens = 0

    def run(self) -> None:
        source, reading = self._job.source, self._converter.reading
        try:
            with progress(self._converter.rows(source, self._config.limit), source.label, self._count) as rows:
                if self._job.demand:
                    self._process_blocks(iter(rows), self._job.demand)
                else:
                    self._process(rows)
        except UserError:
            if self._first_fault is None:
                raise
        self._summary.remarks += reading.remarks
        self._summary.warnings += reading.warnings
        self._conclude()

    def _process_blocks(self, rows: Iterator[Row], demand: Demand) -> None:
        summary = self._summary
        for size in block_sizes():
            before = summary.rows
            self._process(islice(rows, size))
            self._writer.flush()
            if summary.rows > before:
                summary.blocks.append((summary.rows, summary.digest))
            if summary.rows < before + size or self._first_fault:
                return
            if summary.rows <= demand.after_rows:
                self._units = self._tokens = 0
            if demand.is_met(self._units, self._tokens):
                summary.is_partial = True
                return

    def _process(self, rows: Iterable[Row]) -> None:
        batch: list[tuple[_Place, list[Draft]]] = []
        characters = 0
        for row, (origin, cells) in enumerate(rows, self._summary.rows):
            if self._has_seen_enough():
                break
            self._summary.rows += 1
            try:
                examples, notes, rating, kept = self._converter.convert(Row(origin, cells))
                if not self._placeholders and isinstance(examples[0], Chat) and examples[0].images:
                    raise _MetAnImage
                place = _Place(row, origin, rating, kept)
                if samples := [example for example in examples if isinstance(example, Sample)]:
                    self._store(place, samples, notes)
                    continue
                drafts = self._labeller.drafts([example for example in examples if not isinstance(example, Sample)])
                drafts[0].rendering.notes |= notes
            except BrokenRow as fault:
                self._count_broken(origin, fault)
                continue
            batch.append((place, drafts))
            characters += sum(len(draft.rendering.text) + 100 for draft in drafts)
            if characters >= _CHARACTERS_PER_BATCH:
                self._tokenise(batch)
                batch, characters = [], 0
        if batch:
            self._tokenise(batch)

    def _count(self) -> int | None:
        if self._config.streaming:
            return None
        converter = Converter(self._config, self._job.section, self._job.kind)
        try:
            return sum(1 for _ in converter.rows(self._job.source, self._config.limit))
        except UserError:
            return None  # The real pass reports it, unless an earlier row is at fault.

    @cached_property
    def _labeller(self) -> Labeller:
        job = self._job
        if job.tokenizer is None:
            raise UserError(f"{job.config.origin} holds text, but the model has no tokenizer. Set model.tokenizer.")
        placeholders = self._placeholders
        has_images = job.image_support.has_tower or bool(placeholders and placeholders.is_possible)
        return Labeller(
            job.config, job.section, job.tokenizer, job.chat_template, job.kind.prompts, placeholders, has_images
        )

    def _tokenise(self, batch: list[tuple[_Place, list[Draft]]]) -> None:
        finished = iter(self._labeller.finish([draft for _, drafts in batch for draft in drafts]))
        for place, drafts in batch:
            samples = [next(finished) for _ in drafts]
            if self._job.kind.pairs and all(sample.num_label_tokens for sample in samples):
                align_replies(samples)
            notes = {note for draft in drafts for note in draft.rendering.notes}
            try:
                self._store(place, samples, notes, has_reply=bool(drafts[0].rendering.spans))
            except BrokenRow as fault:
                self._count_broken(place.origin, fault)
        self._summary.stop_token_ids = sorted(self._labeller.stop_token_ids)
        self._summary.used_chat_template = self._labeller.used_chat_template
        self._summary.is_split = self._labeller.used_chat_template and self._config.train_on == "each_reply"

    def _store(self, place: _Place, whole: list[Sample], notes: set[str], has_reply: bool = False) -> None:
        """`whole` is the row's sample, the two of its pair, or one for each reply. Only those can be dropped singly."""
        summary, max_length, kind = self._summary, self._config.max_length, self._job.kind
        row, origin = place.row, place.origin
        for sample in whole:
            check_vocabulary(sample, self._job.vocab_size)
        for note in sorted(notes):
            summary.note(note, origin)
        if self._converter.format == "text":
            for low, high in split_document(len(whole[0]), max_length):
                self._add_unit([Sample(whole[0].input_ids[low:high], whole[0].labels[low:high], origin)], row)
            return
        kept = [self._cut(sample, place) for sample in whole]
        if not kind.pairs:
            kept = [sample for sample in kept if sample.num_label_tokens] or kept[:1]
        limit = f"{self._job.length_key} ({max_length})"
        if (kind.prompts or kind.rating == "margin") and max(map(len, whole)) > max_length:
            summary.dropped_rows += 1
            reader = "the model" if kind.prompts else "a reward model"
            summary.note(f"are dropped, as {reader} has to see their end, which is beyond {limit}", origin)
            return
        if not kind.prompts and not all(sample.num_label_tokens for sample in kept):
            is_cut_off = has_reply or all(sample.num_label_tokens for sample in whole)
            if kind.pairs:
                cause = "chosen or rejected has no labelled reply" + (f" within {limit}" if is_cut_off else "")
            else:
                cause = f"no label is left within {limit}" if is_cut_off else "every reply has weight 0"
            if is_cut_off and whole[0].images:
                cause += ". Their images take room: raise it, or ask for fewer tokens in model.processor"
            if is_cut_off or not kind.is_plain or self._converter.format != "tokenized":
                summary.dropped_rows += 1
                summary.note(f"are dropped, as {cause}", origin)
                return
            summary.note("have no label", origin)
            kept = [replace(kept[0], row="")]  # It is never judged, and `evaluation` must not change the digest.
        if max(map(len, whole)) > max_length:
            summary.cut_rows += 1
            summary.note(f"are cut to {limit}, and lose their end", origin)
        if kind.pairs and _are_identical(*kept):
            when = "" if _are_identical(*whole) else f" within {limit}"
            summary.note(
                f"have identical chosen and rejected replies{when}. They are kept, but show no preference", origin
            )
        if kind.rating == "label":
            summary.longest_prompt = max(summary.longest_prompt, kept[0].prompt_length)
            summary.longest_reply = max(summary.longest_reply, len(kept[0]) - kept[0].prompt_length)
        self._add_unit(kept, row)

    def _cut(self, sample: Sample, place: _Place) -> Sample:
        length, images = cut(sample, self._config.max_length)
        if self._placeholders and 0 < len(images) < len(sample.images):
            texts = self._placeholders.require().replacements
            if texts(images) != texts(sample.images)[: len(images)]:  # Some give a lone image more tokens.
                length, images = cut(sample, sample.images[0].start)
        return Sample(sample.input_ids[:length], sample.labels[:length], place.origin, place.rating, place.kept, images)

    def _add_unit(self, samples: list[Sample], row: int) -> None:
        self._units += 1
        self._tokens += len(samples[-1])
        for sample in samples:
            self._writer.add(sample, row)

    def _count_broken(self, origin: str, fault: BrokenRow) -> None:
        message = f"{origin}: {str(fault).rstrip('.')}"
        if not self._config.skip_broken_rows and self._first_fault is None:
            self._first_fault = _Fault(message, self._summary.rows, time.monotonic())
        self._summary.skipped_rows += 1
        self._summary.note("are broken, and skipped", message)

    def _has_seen_enough(self) -> bool:
        if (fault := self._first_fault) is None:
            return False
        return self._summary.rows - fault.rows_read >= _SURVEY_ROWS or time.monotonic() - fault.time > _SURVEY_SECONDS

    def _refusal(self, fault: _Fault) -> str:
        broken, read = self._summary.skipped_rows, self._summary.rows
        if 2 * broken < read or (broken == 1 and read > 1):
            return f"{fault.message}. To leave such rows out, set {self._job.section}.skip_broken_rows: true."
        return f"{fault.message}." + (f" {broken:,} of the first {read:,} rows fail." if read > 1 else "")

    def _conclude(self) -> None:
        if self._first_fault is not None:
            raise UserError(self._refusal(self._first_fault) + self._converter.hint)
        self._converter.conclude()
        summary, label = self._summary, self._job.source.label
        summary.format = self._converter.format or ""
        if not summary.rows:
            raise UserError(f"{label} holds no rows.")
        is_left = summary.rows > summary.dropped_rows + summary.skipped_rows
        if not (is_left if self._job.kind.prompts else self._writer.label_count):
            raise UserError(
                " ".join([f"{label} has no token to train on.", *summary.sentences()]) + self._converter.hint
            )
        if not self._job.kind.prompts and (unused := ", ".join(map(excerpt, self._converter.unused_columns[:20]))):
            remark = f"{label}: columns that are not used: {unused}."
            if summary.format == "text" and self._config.format == "auto" and self._config.text is None:
                remark += f" To train on replies, set {self._job.section}.prompt and {self._job.section}.completion."
            summary.remarks.append(remark)


def _are_identical(first: Sample, second: Sample) -> bool:
    return np.array_equal(first.input_ids, second.input_ids) and np.array_equal(first.labels, second.labels)
