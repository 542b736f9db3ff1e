"""One dataset, from its config to a token store: read, convert, tokenise, fit, and count what is left out."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data.formats.converter import Converter
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.rows import BrokenRow, Row, excerpt
from meshtune.components.data.reading.sources import Source
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.cache import cached, file_digest
from meshtune.components.data.tokenizing.chat_template import Templates
from meshtune.components.data.tokenizing.encoder import tokenizer_digest
from meshtune.components.data.tokenizing.fitting import check_vocabulary, split_document
from meshtune.components.data.tokenizing.labelling import Draft, Labeller
from meshtune.components.data.tokenizing.megatron import open_megatron
from meshtune.components.data.tokenizing.store import StoreWriter, TokenStore, write_store
from meshtune.components.errors import UserError

_CHARACTERS_PER_BATCH = 500_000
# After a broken row, this much more is read, to tell a stray fault from one that most rows have.
_SURVEY_ROWS, _SURVEY_SECONDS = 100, 1
# These act on finished samples, or have been resolved. Any other key, also a future one, is part of the cache key.
_NOT_IN_KEY = {"path", "chat_template", "shuffle", "weight", "validation_share"}
_NEED_COLUMNS = ("system", "prompt", "completion", "text", "messages")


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

    def open(self) -> TokenStore:
        wanted, found = self.config.format, self.source.is_megatron
        if wanted != "auto" and (wanted == "megatron") != found:
            kind = "is" if found else "is not"
            raise UserError(f"{self.section}.format is {wanted}, but {self.config.path} {kind} a .bin and .idx pair.")
        if found:
            if templates := [key for key in _NEED_COLUMNS if getattr(self.config, key)]:
                raise UserError(f"{self.section}.{templates[0]} is set, but Megatron data has no columns. Remove it.")
            return open_megatron(self.source, self.config, self.vocab_size)

        contents = self._contents()

        def build(folder: Path) -> None:
            with write_store(folder) as writer:
                _Build(self, writer).run()
            if self._contents() != contents:
                raise UserError(f"{self.config.path} changed while it was being read. Run again when it is complete.")

        options = self.config.model_dump(exclude=_NOT_IN_KEY)
        tokenizer = None if self.tokenizer is None else tokenizer_digest(self.tokenizer)
        wording = [self.section, self.length_key, self.source.label]  # Stored origins and notes hold these.
        return cached([contents, options, tokenizer, self.chat_template, self.vocab_size, wording], build, TokenStore)

    def _contents(self) -> list[Any]:
        try:
            return [(file.name, file_digest(file.path)) for file in self.source.files]
        except OSError as error:
            raise UserError(f"{self.section}.path: {error.filename} cannot be read: {error.strerror}.") from None


class _Fault(NamedTuple):
    message: str
    rows_read: int
    time: float


class _Build:
    def __init__(self, job: Preparation, writer: StoreWriter) -> None:
        self._job, self._config = job, job.config
        self._writer, self._summary = writer, writer.summary
        self._converter = Converter(job.config, job.section)
        self._first_fault: _Fault | None = None

    def run(self) -> None:
        source, reading = self._job.source, self._converter.reading
        try:
            with progress(self._converter.rows(source, self._config.limit), source.label, self._count) as rows:
                self._process(rows)
        except UserError:
            if self._first_fault is None:
                raise
        self._summary.remarks += reading.remarks
        self._summary.warnings += reading.warnings
        self._conclude()

    def _process(self, rows: Iterable[Row]) -> None:
        batch: list[tuple[int, str, Draft]] = []
        characters = 0
        for row, (origin, cells) in enumerate(rows):
            if self._has_seen_enough():
                break
            self._summary.rows += 1
            try:
                example, notes = self._converter.convert(Row(origin, cells))
                if isinstance(example, Sample):
                    self._store(row, origin, example, notes)
                    continue
                draft = self._labeller.shortened(self._labeller.draft(example), self._config.max_length)
                draft.rendering.notes |= notes
            except BrokenRow as fault:
                self._count_broken(origin, fault)
                continue
            batch.append((row, origin, draft))
            characters += len(draft.rendering.text) + 100
            if characters >= _CHARACTERS_PER_BATCH:
                self._tokenise(batch)
                batch, characters = [], 0
        if batch:
            self._tokenise(batch)

    def _count(self) -> int | None:
        try:
            return sum(1 for _ in Converter(self._config, self._job.section).rows(self._job.source, self._config.limit))
        except UserError:
            return None  # The real pass reports it, unless an earlier row is at fault.

    @cached_property
    def _labeller(self) -> Labeller:
        job = self._job
        if job.tokenizer is None:
            raise UserError(f"{job.config.origin} holds text, but the model has no tokenizer. Set model.tokenizer.")
        return Labeller(job.config, job.section, job.tokenizer, job.chat_template)

    def _tokenise(self, batch: list[tuple[int, str, Draft]]) -> None:
        finished = self._labeller.finish([draft for _, _, draft in batch])
        for (row, origin, draft), tokens in zip(batch, finished, strict=True):
            try:
                self._store(row, origin, tokens, draft.rendering.notes, has_reply=bool(draft.rendering.spans))
            except BrokenRow as fault:
                self._count_broken(origin, fault)
        self._summary.stop_token_ids = sorted(self._labeller.stop_token_ids)
        self._summary.used_chat_template = self._labeller.used_chat_template

    def _store(self, row: int, origin: str, tokens: Sample, notes: set[str], has_reply: bool = False) -> None:
        check_vocabulary(tokens, self._job.vocab_size)
        for note in sorted(notes):
            self._summary.note(note, origin)
        whole, summary = Sample(tokens.input_ids, tokens.labels, origin), self._summary
        max_length = self._config.max_length
        limit = f"{self._job.length_key} ({max_length})"
        if self._converter.format == "text":
            for low, high in split_document(len(whole), max_length):
                self._writer.add(Sample(whole.input_ids[low:high], whole.labels[low:high], origin), row)
            return
        kept = Sample(whole.input_ids[:max_length], whole.labels[:max_length], origin)
        if not kept.num_label_tokens:
            if whole.num_label_tokens or self._converter.format != "tokenized":
                summary.dropped_rows += 1
                is_cut_off = has_reply or whole.num_label_tokens
                cause = f"no label is left within {limit}" if is_cut_off else "every reply has weight 0"
                summary.note(f"are dropped, as {cause}", origin)
                return
            summary.note("have no label", origin)
        if len(kept) < len(whole):
            summary.cut_rows += 1
            summary.note(f"are cut to {limit}, and lose their end", origin)
        self._writer.add(kept, row)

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

    def _refusal(self, fault: _Fault) -> UserError:
        broken, read = self._summary.skipped_rows, self._summary.rows
        if 2 * broken < read or (broken == 1 and read > 1):
            return UserError(
                f"{fault.message}. To leave such rows out, set {self._job.section}.skip_broken_rows: true."
            )
        return UserError(f"{fault.message}." + (f" {broken:,} of the first {read:,} rows fail." if read > 1 else ""))

    def _conclude(self) -> None:
        if self._first_fault is not None:
            raise self._refusal(self._first_fault)
        self._converter.conclude()
        summary, label = self._summary, self._job.source.label
        summary.format = self._converter.format or ""
        if not summary.rows:
            raise UserError(f"{label} holds no rows.")
        if not self._writer.label_count:
            raise UserError(" ".join([f"{label} has no token to train on.", *summary.sentences()]))
        if unused := ", ".join(map(excerpt, self._converter.unused_columns[:20])):
            remark = f"{label}: columns that are not used: {unused}."
            if summary.format == "text" and self._config.format == "auto" and self._config.text is None:
                remark += f" To train on replies, set {self._job.section}.prompt and {self._job.section}.completion."
            summary.remarks.append(remark)
