"""Prompts for a trained model, as the very tokens that came before a reply in its training."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data.formats.columns import ColumnTemplate, Record
from meshtune.components.data.formats.converter import Converter
from meshtune.components.data.formats.examples import Chat, Document, Example, Message
from meshtune.components.data.formats.prompts import before_last_reply
from meshtune.components.data.reading.own_code import call_target
from meshtune.components.data.reading.rows import BrokenRow, DataFile, Reading
from meshtune.components.data.reading.sources import READERS, ending, find_source, read_file
from meshtune.components.data.reading.text_files import bounded_lines, open_text
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.chat_template import Templates
from meshtune.components.data.tokenizing.labelling import Labeller
from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

_ROWS_TO_LEARN_FROM = 100


class Prompt(NamedTuple):
    text: str
    ids: list[int]


class Prompter:
    def __init__(
        self,
        dataset: DatasetConfig,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: Templates | None,
        system: str | None,
        kind: RowKind,
    ) -> None:
        """`system` replaces the run's system prompt."""
        labelling = dataset.model_copy(update={"train_on": "last_reply"})
        self._labeller = Labeller(labelling, "dataset", tokenizer, chat_template, kind.prompts)
        self._is_open_ended = kind.prompts
        self._template = ColumnTemplate(dataset.prompt or "{prompt}", "dataset.prompt")

        # The rows show what the config does not: the detected format, and a system prompt that they bring along.
        examples = _first_examples(dataset, tokenizer, kind)
        chats = [example for example in examples if isinstance(example, Chat)]
        is_text = dataset.format in ("text", "megatron") or dataset.text is not None
        self._continues_text = is_text or any(isinstance(example, Document) for example in examples)
        self.can_chat = chat_template is not None and not self._continues_text
        self._separator = (chats[0].separator if chats else None) or ""
        # Without a template, it depends on the reply whether a space before it counts as its own or as the prompt's.
        reply = chats[0].messages[-1]["content"] if chats and chat_template is None else "Reply"
        self._any_reply = {"role": "assistant", "content": reply}
        # Like a system prompt, template options that all rows share are part of what the model has learnt.
        self._options = chats[0].options if chats and all(chat.options == chats[0].options for chat in chats) else {}
        systems = {chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else "" for chat in chats}
        if system is None and dataset.system is None and len(systems) > 1:
            logger.info("The training rows have several system prompts, so none is used. --system sets one.")
        self._system = system if system is not None else systems.pop() if len(systems) == 1 else ""
        has_template = system is None and dataset.system is not None
        self._system_template = ColumnTemplate(dataset.system or "", "dataset.system") if has_template else None

    def user_turn(self, text: str) -> Message:
        """What is typed takes the place of the template's column. With several columns, it is the whole turn."""
        columns = set(self._template.columns)
        filled = self._template.fill(Record(dict.fromkeys(columns, text))) if len(columns) == 1 else text
        return {"role": "user", "content": filled}

    def ids(self, turns: Sequence[Message], record: Record | None = None) -> list[int]:
        if not turns[-1]["content"].strip():
            raise BrokenRow("the prompt is empty")
        if self._continues_text:
            return self._tokens(Document(turns[-1]["content"])).input_ids[:-1].tolist()  # Less its EOS.
        system = self._system_prompt(record or Record({}))
        opening = [{"role": "system", "content": system}] if system.strip() else []
        chat = Chat([*opening, *turns], separator=self._separator, options=self._options)
        if self._is_open_ended:
            return self._tokens(chat).input_ids.tolist()
        return before_last_reply(self._tokens(replace(chat, messages=[*chat.messages, self._any_reply])))

    def read(self, path: Path) -> list[Prompt]:
        """A prompt per line of a text file, or per row of a table that has the template's columns."""
        if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a name that is too long.
            raise UserError(f"--prompts {path}: no such file.")
        if not os.access(path, os.R_OK):
            raise UserError(f"--prompts {path} cannot be read: permission denied.")
        prompts = []
        reading = Reading(lambda names: all(map(Record(dict.fromkeys(names)).find, self._template.columns)))
        reading.detects = False
        for origin, cells in self._rows(DataFile(path.name, path), reading):
            try:
                if isinstance(cells, BrokenRow):
                    raise cells
                record = None if isinstance(cells, str) else Record(cells)
                text = self._template.fill_required(record) if record else str(cells)
                turn = {"role": "user", "content": text} if record else self.user_turn(text)
                prompts.append(Prompt(text, self.ids([turn], record)))
            except BrokenRow as fault:
                raise UserError(f"{origin}: {fault}.") from None
        for warning in reading.warnings:
            logger.warning("%s", warning)
        if not prompts:
            raise UserError(f"--prompts {path} holds no prompt.")
        return prompts

    def _rows(self, file: DataFile, reading: Reading) -> Iterator[tuple[str, str | dict[str, object] | BrokenRow]]:
        if ending(file.name) in READERS.keys() - {".txt"}:
            yield from read_file(file, reading)
            return
        with open_text(file, reading) as stream:
            for number, line in enumerate(bounded_lines(stream, file), 1):
                if line.strip():
                    yield f"{file.name}:{number}", line.removesuffix("\n")

    def _system_prompt(self, record: Record) -> str:
        if self._system_template is None:
            return record.text("system") or self._system
        if missing := [column for column in self._system_template.columns if record.find(column) is None]:
            raise BrokenRow(f"the run's system prompt needs the column {missing[0]!r}. Give its text with --system")
        return self._system_template.fill(record)

    def _tokens(self, example: Chat | Document) -> Sample:
        return self._labeller.finish([self._labeller.draft(example)])[0]


def _first_examples(dataset: DatasetConfig, tokenizer: PreTrainedTokenizerBase, kind: RowKind) -> list[Example]:
    converter = Converter(dataset, "dataset", kind)
    try:
        first = dataset.model_copy(update={"limit": _ROWS_TO_LEARN_FROM})
        source = call_target(first, "dataset", tokenizer, seed=0) if dataset.target else find_source(first, "dataset")
        return [Document("")] if source.is_megatron else list(converter.examples(source, _ROWS_TO_LEARN_FROM))
    except UserError:
        logger.info("%s cannot be read from here, so prompts follow the run's config alone.", dataset.origin)
        return []
