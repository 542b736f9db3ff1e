"""Prompts for a trained model, as the very tokens that came before a reply in its training."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data import dialects
from meshtune.components.data.formats.columns import ColumnTemplate, Record, is_empty
from meshtune.components.data.formats.converter import Converter, own_system, template_options
from meshtune.components.data.formats.examples import IMAGE, Chat, Document, Example, Message
from meshtune.components.data.formats.images import ImageColumn
from meshtune.components.data.formats.messages import parse_chat
from meshtune.components.data.formats.prompts import before_last_reply
from meshtune.components.data.formats.tool_calls import parse_tools
from meshtune.components.data.images import TEXT_ONLY, ImageSupport
from meshtune.components.data.reading.own_code import call_target
from meshtune.components.data.reading.rows import BrokenRow, DataFile, Reading, parse_json
from meshtune.components.data.reading.sources import READERS, ending, find_source, read_file
from meshtune.components.data.reading.text_files import bounded_lines, open_text
from meshtune.components.data.sample import Image
from meshtune.components.data.tokenizing.chat_template import Templates
from meshtune.components.data.tokenizing.labelling import Draft, Labeller
from meshtune.components.data.tokenizing.placeholders import Placeholders
from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

_ROWS_TO_LEARN_FROM = 100


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    images: tuple[Image, ...] = ()


class Prompter:
    def __init__(
        self,
        dataset: DatasetConfig,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: Templates | None,
        system: str | None,
        kind: RowKind,
        options: dict[str, Any] | None = None,
        image_support: ImageSupport = TEXT_ONLY,
    ) -> None:
        """`system` replaces the run's system prompt, and `options` its template's options, among which are `tools`."""
        self._is_open_ended = kind.prompts
        self._template = ColumnTemplate(dataset.prompt or "{prompt}", "dataset.prompt")

        # The rows show what the config does not: the detected format, and a system prompt that they bring along.
        examples = _first_examples(dataset, tokenizer, kind)
        chats = [example for example in examples if isinstance(example, Chat)]
        labelling = dataset.model_copy(update={"train_on": "last_reply"})
        placeholders = Placeholders(image_support, dataset, "dataset")
        self._labeller = Labeller(
            labelling, "dataset", tokenizer, chat_template, kind.prompts, placeholders, image_support.has_tower
        )
        self._image_column = ImageColumn(dataset.image, "dataset")
        self._image_column.leave([*self._template.columns, *dataset.ignore_columns])
        is_text = dataset.format in ("text", "megatron") or dataset.text is not None
        self._continues_text = is_text or any(isinstance(example, Document) for example in examples)
        self.can_chat = chat_template is not None and not self._continues_text
        self._separator = (chats[0].separator if chats else None) or ""
        # Without a template, it depends on the reply whether a space before it counts as its own or as the prompt's.
        reply = chats[0].messages[-1]["content"] if chats and chat_template is None else "Reply"
        self._any_reply = {"role": "assistant", "content": reply}
        if options and not self.can_chat:
            raise UserError("--tools and --chat-template-kwargs are for a chat template, and this run has used none.")
        # Like a system prompt, the options and tools that all rows share are part of what the model has learnt.
        self._options = _shared([chat.options for chat in chats]) or {}
        if tools := _shared([chat.tools for chat in chats]):
            self._options = self._options | {"tools": tools}
        elif any(chat.tools for chat in chats) and "tools" not in (options or {}):
            logger.info("The training rows have several sets of tools, so none is offered. --tools names one.")
        self._options = self._options | (options or {})
        self._is_worded, self._said = dataset.prompt is not None, set[str]()
        systems = {chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else "" for chat in chats}
        if system is None and dataset.system is None and len(systems) > 1:
            logger.info("The training rows have several system prompts, so none is used. --system sets one.")
        self._system = system if system is not None else systems.pop() if len(systems) == 1 else ""
        has_template = system is None and dataset.system is not None
        self._system_template = ColumnTemplate(dataset.system or "", "dataset.system") if has_template else None

    def user_turn(self, text: str, images: Sequence[str | Path] = ()) -> Message:
        """What is typed takes the place of the template's column. With several columns, it is the whole turn.

        `images` are files or URLs, which go before the text.
        """
        columns = set(self._template.columns)
        filled = self._template.fill(Record(dict.fromkeys(columns, text))) if len(columns) == 1 else text
        if not images:
            return {"role": "user", "content": filled}
        # What is typed starts in the working directory, wherever the data's images are.
        sources = [
            name if "://" in name or name[:1] == "~" else str(Path(name).absolute()) for name in map(str, images)
        ]
        return {"role": "user", "content": IMAGE * len(images) + filled, "images": sources}

    @property
    def constant_system_prompt(self) -> str:
        """Empty if there is none, or if it depends on the row."""
        return "" if self._system_template and self._system_template.columns else self._system_prompt(Record({}))

    @property
    def stop_token_ids(self) -> set[int]:
        """What would end the replies to the prompts so far."""
        return self._labeller.stop_token_ids

    def prompt(self, turns: Sequence[Message], record: Record | None = None, folder: Path | None = None) -> Prompt:
        """A turn lists its `images`, as `user_turn` does. Their paths start in `folder`."""
        if not turns[-1]["content"].strip():
            raise BrokenRow("the prompt is empty")
        record = record or Record({})
        system = "" if turns[0]["role"] == "system" else self._system_prompt(record)
        (sample,) = self._labeller.finish([self._draft(turns, system, self._own_options(record), folder)])
        text = turns[-1]["content"].replace(IMAGE, "")
        if self._continues_text:
            return Prompt(text, sample.input_ids[:-1].tolist())  # Less its EOS.
        ids = sample.input_ids.tolist() if self._is_open_ended else before_last_reply(sample)
        return Prompt(text, ids, sample.images)

    def text(self, turns: Sequence[Message], system: str) -> str:
        """What a prompt's ids spell, for a program that tokenizes by itself."""
        rendering = self._draft(turns, system, {}).rendering
        return rendering.text[: rendering.spans[-1][0] if rendering.spans else None]

    def read(self, path: Path) -> list[Prompt]:
        """A prompt per line of a text file, or per row of a table that has the template's columns."""
        if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a name that is too long.
            raise UserError(f"--prompts {path}: no such file.")
        if not os.access(path, os.R_OK):
            raise UserError(f"--prompts {path} cannot be read: permission denied.")
        prompts = []
        reading = Reading(lambda names: self._fills(Record(dict.fromkeys(names))) or "messages" in names)
        reading.detects = False
        for origin, cells in self._rows(DataFile(path.name, path), reading):
            try:
                if isinstance(cells, BrokenRow):
                    raise cells
                if isinstance(cells, str):
                    prompts.append(Prompt(cells, self.prompt([self.user_turn(cells)]).ids))
                else:
                    turns = self._turns(record := Record(cells))
                    prompts.append(self.prompt(turns, record, reading.folder))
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
            return own_system(record, self._template.columns) or self._system
        if missing := [column for column in self._system_template.columns if record.find(column) is None]:
            raise BrokenRow(f"the run's system prompt needs the column {missing[0]!r}. Give its text with --system")
        return self._system_template.fill(record)

    def _fills(self, record: Record) -> bool:
        return all(map(record.find, self._template.columns))

    def _turns(self, record: Record) -> list[Message]:
        """A whole chat loses its last reply, so that training rows can be asked as they are."""
        given = self._template.turns(record) if self._fills(record) else record.turns("messages")
        if given is None:
            chat = Chat([{"role": "user", "content": self._template.fill_required(record)}])
        else:
            chat = parse_chat(given)
        if (listed := self._image_column.of(record)).sources or chat.images:
            chat = self._image_column.placed(chat, listed)
        first, *rest = chat.messages
        turns = [first | {"images": chat.images} if chat.images else first, *rest]
        return turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns

    def _own_options(self, record: Record) -> dict[str, Any]:
        options = template_options(record)
        for column in dialects.TOOL_COLUMNS:
            # Beside a prompt template, a column called `tools` may be about anything.
            is_text = isinstance(record.structure(column), str) or column in self._template.columns
            if not is_empty(record.get(column)) and not (self._is_worded and is_text):
                return options | {"tools": record.nested(column)}
        return options

    def _draft(
        self, turns: Sequence[Message], system: str, own_options: dict[str, Any], folder: Path | None = None
    ) -> Draft:
        images = tuple(source for turn in turns for source in turn.get("images", ()))
        turns = [{key: value for key, value in turn.items() if key != "images"} for turn in turns]
        if self._continues_text:
            if images:
                raise BrokenRow("the run was trained on documents, which have no place for an image")
            return self._labeller.draft(Document(turns[-1]["content"]))
        opening = [{"role": "system", "content": system}] if system.strip() and turns[0]["role"] != "system" else []
        ending = [] if self._is_open_ended else [self._any_reply]
        options = self._options | own_options
        chat = Chat(
            [*opening, *turns, *ending], separator=self._separator, options=options, images=images, folder=folder
        )
        draft = self._labeller.draft(chat)
        for note in sorted(draft.rendering.notes - self._said):
            logger.warning("Prompts %s.", note)
            self._said.add(note)
        return draft


def read_tools(path: Path) -> list[dict[str, Any]]:
    try:
        return parse_tools(parse_json(path.read_text(encoding="utf-8-sig"), "the file")) or []
    except OSError as error:
        raise UserError(f"--tools {path}: {error.strerror}.") from None
    except (BrokenRow, UnicodeDecodeError) as fault:
        raise UserError(f"--tools {path}: {fault}. It should hold a JSON list of tools.") from None


def _shared(values: list[Any]) -> Any:
    return values[0] if values and all(value == values[0] for value in values) else None


def _first_examples(dataset: DatasetConfig, tokenizer: PreTrainedTokenizerBase, kind: RowKind) -> list[Example]:
    limit = min(dataset.limit or _ROWS_TO_LEARN_FROM, _ROWS_TO_LEARN_FROM)
    first, section = dataset.model_copy(update={"limit": limit}), "dataset"
    try:
        source = call_target(first, section, tokenizer, seed=0) if first.target else find_source(first, section)
        return [Document("")] if source.is_megatron else list(Converter(first, section, kind).examples(source, limit))
    except UserError:
        logger.info("%s cannot be read from here, so prompts follow the run's config alone.", dataset.origin)
        return []
