"""What to tell a user whose rows fit no format. A hint that is followed has to give a run that makes sense."""

from meshtune.components.config.method import RowKind
from meshtune.components.data.dialects import MEDIA_KEYS, is_turn
from meshtune.components.data.formats.columns import Record, Templates, is_empty
from meshtune.components.data.formats.pairs import OPENAI_SIDES, SIDES
from meshtune.components.data.reading.rows import column_key, excerpt
from meshtune.components.errors import suggest

_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input", "text")
_REPLIES = ("completion", "answer", "response", "output", "chosen", "solution", "target", "ideal")
_NEVER = ("id", "idx", "index", "uuid", "non_preferred_output", "system", *MEDIA_KEYS)
USE_DPO = "To train on preference pairs, set method.name: dpo, or method.pairs: true for a loss of your own."


def explain(
    record: Record, section: str, templates: Templates, problem: str, whole_chats: list[str], kind: RowKind
) -> str:
    """`whole_chats` are the columns that hold both a prompt and a reply."""
    found = f"The columns are: {', '.join(map(excerpt, list(record.cells)[:30])) or 'none'}."
    showable = _showable(record)
    present = set(map(column_key, record.cells))
    for key, template in templates.items():
        if missing := [column for column in template.columns if column_key(column) not in present]:
            hint = suggest(missing[0], showable)
            if not hint.startswith("Did") and key != "messages":
                hint = "Write {{ and }} for braces that are text."
            return f"{section}.{key} names the column {missing[0]!r}, which is not there. {found} {hint}"
    columns = [column for column in showable if not _is_bookkeeping(column)]
    if kind.pairs:
        return f"{problem}. {found} {needs_pairs(section)}"
    if kind.prompts:
        prompt = likely_prompt(record, columns) or "column"
        return f'{problem}. {found} Say which holds the prompt, as in {section}.prompt: "{{{prompt}}}".'
    advice = _advice(record, section, columns, whole_chats)
    return f"{problem}. {found} {f'{USE_DPO} Or train on one reply. ' if is_pair(record) else ''}{advice}"


def needs_pairs(section: str) -> str:
    return (
        f"The method needs preference pairs. Name their replies with {section}.chosen and {section}.rejected, "
        'as in "{column}", or set method.name: sft for rows with one reply.'
    )


def is_pair(record: Record) -> bool:
    return any(set(map(column_key, record.cells)) >= set(sides) for sides in (SIDES, OPENAI_SIDES))


def likely_prompt(record: Record, unused: list[str]) -> str | None:
    """Of the `unused` columns, one that may hold the prompt."""
    columns = [column for column in _showable(record) if column in unused and not _is_bookkeeping(column)]
    texts = [column for column in columns if record.turns(column) or _is_wordy(record.cells[column])]
    return _named(columns, _PROMPTS) or next(iter(texts), None)


def _advice(record: Record, section: str, columns: list[str], whole_chats: list[str]) -> str:
    if is_turn(record.cells):
        return 'Each row is a single turn. Put the turns of one chat into one row, as in {"messages": [...]}.'
    chats = [column for column in columns if column in whole_chats]
    if chats and not has_reply(record):
        return f"Say which holds the chat to train on, for example:\n  {section}:\n    messages: {chats[0]}"
    usable = [column for column in columns if record.turns(column) or _is_plain(record.cells[column])]
    if not usable:
        return "None of them holds plain text or a list of turns. docs/data.md shows the formats."
    reply = _named(usable, _REPLIES)
    others = [column for column in usable if column != reply] or usable
    prompt = _named(others, _PROMPTS) or others[0]
    reply = reply or next((column for column in usable if column != prompt), prompt)
    pair = f'    prompt: "{{{prompt}}}"\n    completion: "{{{reply}}}"' if reply != prompt else ""
    document = "" if record.turns(prompt) else f'    text: "{{{prompt}}}"'
    if not pair and not document:
        return f"The column {prompt!r} holds turns, but no prompt with a reply to train on."
    examples = "\nor, for whole documents:\n".join(filter(None, (pair, document)))
    examples += f"\nor, for that column's chat alone:\n    messages: {chats[0]}" if chats else ""
    return f"Say which to train on, for example:\n  {section}:\n{examples}"


def has_reply(record: Record) -> bool:
    """Whether a column is named like a reply, and is text. A chat beside it may be only what came before."""
    return any(column_key(name) in _REPLIES and _is_plain(record.structure(name)) for name in record.cells)


def _showable(record: Record) -> list[str]:
    return [column for column in record.cells if column.isprintable() and len(column) < 60]


def _is_wordy(cell: object) -> bool:
    return isinstance(cell, str) and " " in cell.strip()


def _is_bookkeeping(column: str) -> bool:
    key = column_key(column)
    return key in _NEVER or key.endswith("_id") or key.startswith(("unnamed", "rejected"))


def _is_plain(cell: object) -> bool:
    return not isinstance(cell, list | dict) and not is_empty(cell)


def _named(columns: list[str], names: tuple[str, ...]) -> str | None:
    return next((column for name in names for column in columns if column_key(column) == name), None)
