"""The manual's pages, and the code blocks and commands in them."""

import re
import shlex
from itertools import dropwhile, takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """Each block's language and text. Of a console session, the text is only what was typed."""
    return [
        (language, "\n".join(re.findall(r"(?m)^\$ (.*)", text)) if language == "console" else text)
        for language, text in _BLOCK.findall(page.read_text(encoding="utf-8"))
        if language in languages or not languages
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def commands(text):
    """The words of each line, without the variables before the program and any redirection after it."""
    for line in text.replace("\\\n", " ").splitlines():
        words = dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(line, comments=True))
        if command := list(takewhile(lambda word: word not in (">", "&", "|"), words)):
            yield command
