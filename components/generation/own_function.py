"""The user's reward or metric, called as TRL calls it."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import cache
from itertools import groupby
from numbers import Real
from typing import Any

from meshtune.components.config.importing import import_target
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.errors import UserError, first_line
from meshtune.components.generation.questions import Answer, Speech

Values = list[float | None]
_LARGEST = 1e100  # Its square is still finite.
_OWN_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
# TRL has no such arguments, so a function gets them only if it names them.
_ON_REQUEST = {"references", "truncated"}


class OwnFunction:
    def __init__(self, name: str, key: str, speech: Speech) -> None:
        self._name, self._key, self._speech = name, key, speech
        self._function = import_target(name, key)
        if not callable(self._function):
            raise self._error("is no function")
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self._named = {one.name for one in named}
        self._required = {one.name for one in named if one.default is one.empty}
        self._columns: set[str] = set()

    def check(self, columns: set[str]) -> None:
        """The function gets all of these in every call, also where a batch of a mix has no row with one."""
        self._columns = columns - ({"prompt"} - self._required)
        if missing := sorted(self._required - columns - _OWN_KEYWORDS - _ON_REQUEST):
            known = ", ".join(map(excerpt, sorted(columns)[:30]))
            raise self._error(f"takes {missing[0]!r}, which is no column of the data. The columns are: {known}")

    def __call__(self, answers: Sequence[Answer], context: dict[str, Any]) -> Values:
        try:
            found = self._call(answers, context)
        except (Exception, SystemExit) as error:  # The function is the user's, and so is whatever it raises.
            rows = groupby(answers, lambda answer: answer.question.origin)
            origin = next((name for name, own in rows if self._fails_alike(list(own), context, error)), None)
            where = origin or f"the batch that starts with {answers[0].question.origin}"
            raise self._error(f"failed on {where} ({type(error).__name__}: {first_line(error)})") from error
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, list | tuple) or len(found) != len(answers):
            given = f"{len(found)} values" if isinstance(found, list | tuple) else excerpt(found)
            raise self._error(
                f"returned {given} for the {len(answers)} completions from {answers[0].question.origin} on. "
                "Return a list with one number, or None, for each"
            )
        return [self._number(value, answer) for value, answer in zip(found, answers, strict=True)]

    def _number(self, value: Any, answer: Answer) -> float | None:
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None:
            return None
        if isinstance(value, Real | Decimal):
            with suppress(OverflowError, ValueError):
                if abs(number := float(value)) < _LARGEST:
                    return number
        shown = "a huge integer" if isinstance(value, int) else excerpt(value)  # Python refuses to write some.
        raise self._error(f"returned {shown} for {answer.question.origin}. Return a finite number or None")

    def _fails_alike(self, answers: Sequence[Answer], context: dict[str, Any], error: BaseException) -> bool:
        """A whole batch's error does not say which row it is about. A function may also fail on any row alone."""
        try:
            self._call(answers, context)
        except (Exception, SystemExit) as other:
            return type(other) is type(error)
        return False

    def _call(self, answers: Sequence[Answer], context: dict[str, Any]) -> Any:
        rows = [answer.question.row for answer in answers]
        keywords: dict[str, Any] = {
            "references": [answer.question.reference for answer in answers],
            "truncated": [answer.reply.is_truncated for answer in answers],
        }
        keywords = {name: values for name, values in keywords.items() if name in self._named}
        keywords |= {column: [row.cells.get(column) for row in rows] for column in sorted(self._columns)}
        keywords["prompts"], keywords["completions"] = map(list, zip(*map(self._exchange, answers), strict=True))
        keywords["completion_ids"] = [answer.reply.ids for answer in answers]
        # Copies, which the function is free to change in place.
        keywords = {name: list(map(copy.deepcopy, values)) for name, values in keywords.items()} | context
        found = self._function(**{name: it for name, it in keywords.items() if self._takes_all or name in self._named})
        return _awaited(found) if inspect.isawaitable(found) else found

    def _exchange(self, answer: Answer) -> tuple[Any, Any]:
        """In the form that the row has: two texts, or two lists of turns."""
        row = answer.question.row
        if row.chat is None:
            return self._speech.text(answer.question.ids.tolist()), answer.text
        if row.is_text:
            return row.chat[-1]["content"], answer.text
        return row.chat, [{"role": "assistant", "content": answer.text}]

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._key}: {self._name} {problem}.")


def _awaited(awaitable: Awaitable[Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:  # A notebook runs a loop already.
        return thread.submit(_event_loop().run_until_complete, awaitable).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client is bound to its loop."""
    return asyncio.new_event_loop()
