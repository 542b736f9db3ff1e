"""One dataset's rows to examples: choosing the format, and adding what a row says beside its turns."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data import dialects
from meshtune.components.data.formats import misfit
from meshtune.components.data.formats.builtin import FORMATS, ONLY_BY_NAME, Format, flatten_squad, with_aligned_labels
from meshtune.components.data.formats.columns import ColumnTemplate, Record, is_empty
from meshtune.components.data.formats.examples import Chat, Example, Pair
from meshtune.components.data.formats.images import ImageColumn
from meshtune.components.data.formats.messages import parse_chat
from meshtune.components.data.formats.pairs import PAIR_FORMATS, SIDES, holds_plain_text, holds_tokens
from meshtune.components.data.formats.prompts import PROMPT_FORMATS, split_off_reply
from meshtune.components.data.formats.ratings import Rating
from meshtune.components.data.formats.tool_calls import parse_tools
from meshtune.components.data.formats.unused_columns import UnusedColumns
from meshtune.components.data.reading.rows import BrokenRow, Reading, Row, column_key, excerpt
from meshtune.components.data.reading.sources import Source
from meshtune.components.data.sample import Sample
from meshtune.components.errors import UserError

_OPTIONS = "chat_template_kwargs"
_RATINGS = {"label": "kto", "margin": "reward"}
# A label judges a reply to a prompt, and HellaSwag's means something else.
_UNRATED = ("text", "megatron", "hellaswag")


class Converted(NamedTuple):
    examples: list[Example]
    """One, or the two of a pair."""
    notes: set[str]
    """What the user should know about the row."""
    rating: float
    kept: str = ""
    """For `Sample.row`."""


class Converter:
    """The first row decides the format."""

    def __init__(self, config: DatasetConfig, section: str, kind: RowKind) -> None:
        self._config, self._section, self._pairs = config, section, kind.pairs
        self._kind = kind
        self._formats, self._judges_a_reply = _formats_of(kind), kind.rating == "label"
        sources = {key: getattr(config, key) for key in ("system", "prompt", "completion", "text", *SIDES, *_RATINGS)}
        self._templates = {
            key: ColumnTemplate(source, f"{section}.{key}") for key, source in sources.items() if source is not None
        }
        self._rating = Rating(kind.rating, self._templates.get(kind.rating), section) if kind.rating else None
        self._images = ImageColumn(config.image, section)
        self._is_worded = bool(self._templates.keys() - {"system", *_RATINGS})
        if config.messages is not None:
            self._set_chat_column(config.messages)
        self._candidates = self._candidate_formats()
        self._ignored = set(map(column_key, config.ignore_columns))
        self.format: str | None = None
        self.unused_columns: list[str] = []
        self.hint = ""
        """What to add to a refusal of the rows, since it may be the cause."""
        detects = config.format == "auto" and self._templates.keys() <= {"system", *_RATINGS}
        self.reading = Reading(
            self.fits, config.name, config.encoding, config.quoting, detects, section, config.streaming
        )

    def rows(self, source: Source, limit: int | None) -> Iterator[Row]:
        return islice(flatten_squad(source.rows(self.reading)), limit)

    def examples(self, source: Source, limit: int | None) -> Iterator[Example]:
        """Those of the first rows that are not broken. Of a pair, the chosen one."""
        for row in self.rows(source, limit):
            with suppress(BrokenRow):
                yield self.convert(row).examples[0]

    def fits(self, columns: Iterable[str]) -> bool:
        return self._first_fit(columns) is not None

    def convert(self, row: Row) -> Converted:
        origin, cells = row
        if isinstance(cells, BrokenRow):
            raise cells
        if self._ignored:
            cells = {column: cell for column, cell in cells.items() if column_key(column) not in self._ignored}
        record = Record(cells)
        name = self.format or self._choose(origin, record)
        trains_replies = self._formats[name].has_turns and not (self._judges_a_reply or self._kind.prompts)
        self._unused.check(origin, record, trains_replies)
        found = self._formats[name].convert(record, self._templates)
        examples = list(found) if isinstance(found, Pair) else [found]
        listed = self._images.of(record)
        for index, example in enumerate(examples):
            if listed.sources or (isinstance(example, Chat) and example.images):
                example = replace(self._images.placed(example, listed), folder=self.reading.folder)
            if isinstance(example, Chat):
                examples[index] = chat = self._completed(example, record, self._formats[name].has_tools)
                record.notes |= example.notes
                if self._judges_a_reply and name != "prompt_completion":
                    examples[index] = _after_the_last_prompt(chat)
            elif "system" in self._templates:
                key = f"{self._section}.system"
                raise UserError(f"{key} is set, but {origin} is {name} data, with no turns. Remove it.")
            elif isinstance(example, Sample) and self._config.shifted_labels:
                examples[index] = with_aligned_labels(example, record.notes)
        converted = Converted(examples, record.notes, self._rating.of(record) if self._rating else 0.0)
        if not self._kind.keeps_cells:
            return converted
        prompt, kept = split_off_reply(examples[0], record)
        if self._kind.prompts and isinstance(prompt, Chat) and all(turn["role"] != "user" for turn in prompt.messages):
            raise BrokenRow("the chat has no user's turn for the model to reply to")
        return converted._replace(examples=[prompt] if self._kind.prompts else examples, kept=kept.dumps())

    def conclude(self) -> None:
        if self.format:
            self._unused.conclude()

    def _completed(self, chat: Chat, record: Record, has_tools: bool) -> Chat:
        present = {column_key(column) for column, cell in record.cells.items() if not is_empty(cell)}
        # Beside a prompt template, a column called `tools` may be about anything.
        if has_tools and not (self._is_worded and chat.separator is not None):
            for column in dialects.TOOL_COLUMNS:
                if column_key(column) in present and not chat.tools:
                    chat = replace(chat, tools=parse_tools(record.nested(column)))
        if options := template_options(record):
            chat = replace(chat, options=options)
        template = self._templates.get("system")
        system = own_system(record, self._used) if template is None else template.fill(record)
        if not system.strip() or chat.messages[0]["role"] == "system":
            return chat
        messages = [{"role": "system", "content": system}, *chat.messages]
        return replace(chat, messages=messages, untrained=frozenset(index + 1 for index in chat.untrained))

    def _candidate_formats(self) -> list[str]:
        if "messages" in self._templates:
            return ["messages"]
        if self._config.format != "auto":
            return [self._config.format]
        if self._pairs and "prompt" in self._templates:
            return ["explicit"]
        if self._pairs:
            return [name for name in PAIR_FORMATS if name != "tokenized" and not (name == "openai" and self._is_worded)]
        if "prompt" in self._templates or "completion" in self._templates:
            may_lack_reply = self._kind.prompts and "completion" not in self._templates
            return ["squad", "prompt_completion", *["prompt"] * may_lack_reply]
        return ["text"] if "text" in self._templates else [name for name in self._formats if name not in ONLY_BY_NAME]

    def _set_chat_column(self, column: str) -> None:
        self._templates["messages"] = template = ColumnTemplate("", f"{self._section}.messages")
        template.columns = [column]

    def _needed(self, name: str) -> list[str]:
        """The format's own columns, except where a template stands in, and those that the templates name."""
        named = [column for template in self._templates.values() for column in template.columns]
        own = [column for column in self._formats[name].required if column not in self._templates]
        return own + [column for column in named if (name, column) != ("squad", "answer")]

    def _first_fit(self, columns: Iterable[str]) -> str | None:
        present = set(map(column_key, columns))
        return next((name for name in self._candidates if present >= set(map(column_key, self._needed(name)))), None)

    def _choose(self, origin: str, record: Record) -> str:
        for key, template in self._templates.items():
            if key not in ("system", "messages") and template.source in record.cells:
                raise UserError(f'{self._section}.{key} is a template. For the column, write "{{{template.source}}}".')
        if self._rating:
            taken = [column for template in self._templates.values() for column in template.columns]
            self._rating.find_column(origin, record, taken, misfit.is_pair(record))
        if self._pairs and self._config.format == "auto" and holds_tokens(record, self._templates):
            self._candidates = ["tokenized"]
        name = self._first_fit(record.cells)
        chats = [column for column in record.cells if _is_whole_chat(record.structure(column))]
        may_search = not self._pairs and "messages" in self._candidates and "messages" not in self._templates
        is_clear = len(chats) == 1 and not misfit.has_reply(record) and not column_key(chats[0]).startswith("rejected")
        if name is None and may_search and is_clear:
            self._set_chat_column(chats[0])
            name = self._first_fit(record.cells)
        if name is None:
            last = self._candidates[-1]
            needs = f"format {last} needs the columns {', '.join(map(repr, self._needed(last)))}"
            problem = "no format fits" if self.reading.detects else needs
            cause = misfit.explain(record, self._section, self._templates, problem, chats, self._kind)
            raise UserError(f"{origin}: {cause}")
        used = [*self._needed(name), *self._formats[name].optional, *(self._rating.columns if self._rating else ())]
        self._used = tuple(used)
        if self._formats[name].has_turns:
            used += [*dialects.SYSTEM_COLUMNS, _OPTIONS]
        if self._formats[name].has_tools and not self._is_worded:
            used += dialects.TOOL_COLUMNS
        self._images.leave(used)
        used += self._images.columns
        self._unused = UnusedColumns(self._section, used, self._is_worded)
        self.unused_columns = self._unused.among(record.cells)
        self._check_pairing(origin, record, name)
        self.format = name
        if may_search and chats and name not in ("messages", "sharegpt", "tokenized") and chats[0] not in used:
            self.reading.warn(
                f"{origin}: the column {excerpt(chats[0])} holds a chat, but the rows are read as {name}. "
                f"To train on the chat, name the column with {self._section}.messages."
            )
        return name

    def _check_pairing(self, origin: str, record: Record, name: str) -> None:
        if not (self._pairs or self._kind.prompts) and misfit.is_pair(Record(dict.fromkeys(self.unused_columns))):
            self.hint = f" {misfit.USE_DPO}"
            self.reading.warn(f"{origin} has a chosen and a rejected reply, which are not used.{self.hint}")
        # Replies that happen to start alike would pass for texts that start with their prompt.
        is_guess = name == "implicit" and self._config.format == "auto" and holds_plain_text(record, self._templates)
        if is_guess and (column := misfit.likely_prompt(record, self.unused_columns)):
            raise UserError(
                f'{origin}: no column is known as the prompt. Name it, as in {self._section}.prompt: "{{{column}}}". '
                f"If chosen and rejected each start with their prompt, set {self._section}.format: implicit."
            )


def _formats_of(kind: RowKind) -> dict[str, Format]:
    if kind.pairs:
        return PAIR_FORMATS
    if kind.prompts:
        return PROMPT_FORMATS
    return {name: found for name, found in FORMATS.items() if not (kind.rating and name in _UNRATED)}


def _after_the_last_prompt(chat: Chat) -> Chat:
    """The earlier replies are only context: a label judges the last."""
    asked = max((turn for turn, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
    return replace(chat, untrained=chat.untrained | frozenset(range(asked)))


def check_method(config: DatasetConfig, section: str, kind: RowKind) -> None:
    """Refuses keys that are for another method's rows."""
    pairs = kind.pairs
    for key, method in _RATINGS.items():
        if getattr(config, key) is not None and key != kind.rating:
            raise UserError(f"{section}.{key} is set, but only method.name: {method} reads it. Set that, or remove it.")
    labels_prompts = config.train_on in ("all", "completion")
    if kind.rating == "label" and (config.text or labels_prompts or config.format in _UNRATED):
        key = "text" if config.text else "train_on" if labels_prompts else "format"
        raise UserError(f"{section}.{key} leaves no prompt with a reply, which KTO's label has to judge. Remove it.")
    if kind.prompts and (config.text or config.format in ("text", "megatron")):
        key = "text" if config.text else "format"
        raise UserError(f"{section}.{key} is for documents, but the method needs prompts. Use {section}.prompt.")
    if config.train_on == "each_reply" and not pairs and (kind.prompts or kind.rating):
        raise UserError(f"{section}.train_on is each_reply, but the method takes each row as one prompt. Remove it.")
    if config.format == "prompt" and not kind.prompts:
        raise UserError(f"{section}.format: prompt has no replies to train on. It is for method.name: grpo.")
    keys = ("completion", "text") if pairs else SIDES
    wrong = [f"{key} is set" for key in keys if getattr(config, key) is not None]
    if config.format != "auto" and config.format not in (PAIR_FORMATS if pairs else (*FORMATS, "megatron", "prompt")):
        wrong.append(f"format is {config.format}")
    if wrong and pairs:
        raise UserError(f"{section}.{wrong[0]}, which is not for pairs. {misfit.needs_pairs(section)}")
    if wrong:
        fix = f"Or remove that key, and name one reply with {section}.completion."
        raise UserError(f"{section}.{wrong[0]}, but the method takes no pairs. {misfit.USE_DPO} {fix}")
    if pairs and config.train_on != "replies":
        raise UserError(f"{section}.train_on is {config.train_on}, but a pair compares its whole replies. Remove it.")


def template_options(record: Record) -> dict[str, Any]:
    """The row's own `chat_template_kwargs`."""
    options = {} if is_empty(record.get(_OPTIONS)) else record.nested(_OPTIONS)
    if not isinstance(options, dict):
        raise BrokenRow(f"the column {_OPTIONS!r} must be an object, but is {excerpt(options)}")
    return options


def own_system(record: Record, used: Collection[str]) -> str:
    """The system prompt that a row brings along. `used` are the columns that have another part in it."""
    present = set(map(column_key, record.cells))
    columns = (column for column in dialects.SYSTEM_COLUMNS if column == "system" or column not in used)
    texts = (_system_text(record, column) for column in columns if column_key(column) in present)
    return next(filter(str.strip, texts), "")


def _system_text(record: Record, column: str) -> str:
    match record.structure(column):
        case {"role": "system", "content": _} as turn:
            return parse_chat([turn]).messages[0]["content"]
    return record.text(column, typed=False)


def _is_whole_chat(value: Any) -> bool:
    """Whether it has a user's turn and a reply. The turns of a prompt, or of a completion, are only half a chat."""
    if not dialects.is_chat(value):
        return False
    roles = [dialects.role_of(turn[key]) for turn in value if (key := dialects.role_key(turn))]
    return not roles or ("user" in roles and not {"assistant", "call"}.isdisjoint(roles))
