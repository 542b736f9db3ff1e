"""Huge rows and endless templates cost little time and memory, and change no token."""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from meshtune.components.data.tokenizing import encoder
from meshtune.components.data.tokenizing.chat_template import OutOfTime, time_limit
from tests.tokenizers import CHAT_TEMPLATE
from tests.unit_tests.data.helpers import TOKENIZER, assistant, load, tokens_of, user, write_jsonl

# One process tries all, with 1 GiB beyond what it has after its imports. Times are the processor's.
CAPPED = """
import json, resource, sys, time
from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import load, tokens_of

load(sys.argv[1])
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
for keys in json.load(sys.stdin):
    start = time.process_time()
    try:
        outcome = [len(ids) for ids, _ in tokens_of(load(**keys))]
    except UserError as error:
        outcome = str(error)
    print(json.dumps([outcome, time.process_time() - start]))
"""
LONG = "Hello world, one two. " * 680_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_a_cap_on_memory_and_time(tmp_path):
    def file(name, text):
        (tmp_path / name).write_text(text)
        return {"path": str(tmp_path / name)}

    def pair(prompt, completion):
        return json.dumps({"prompt": prompt, "completion": completion}) + "\n"

    small = file("small.jsonl", pair("Hi", "Hello"))
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    cases = [
        ({**small, "chat_template": loops + CHAT_TEMPLATE, "skip_broken_rows": True}, "the limit of 2 seconds"),
        ({**small, "chat_template": "{{ 'a' * 9999999 }}" + CHAT_TEMPLATE}, "adds over 1,000,000 characters"),
        (file("over.jsonl", pair(LONG + LONG[:2_000_000], "b")), "the limit of 16,000,000 characters"),
        (file("prompt.jsonl", pair(LONG, "b")), "no label is left within dataset.max_length (2048)"),
        (file("reply.csv", f'prompt,completion\na,"{LONG}"\n'), [2048]),
        ({**file("word.jsonl", pair("a", "b" * len(LONG))), "chat_template": "none", "join": "tokens"}, [2048]),
    ]
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, small["path"]],
        input=json.dumps([keys for keys, _ in cases]),
        capture_output=True,
        text=True,
        timeout=120,
        cwd=Path(__file__).parents[3],
        check=False,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    for (_, expected), (outcome, seconds) in zip(cases, map(json.loads, result.stdout.splitlines()), strict=True):
        assert expected == outcome or expected in outcome
        assert seconds < 5


def test_the_time_of_other_threads_does_not_count():
    def busy(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    with time_limit(0.05), ThreadPoolExecutor() as pool:
        pool.submit(busy, 0.2).result()
    with pytest.raises(OutOfTime), time_limit(0.05):
        busy(5)


def metaspace_tokenizer(bpe):
    """As SentencePiece's, which put a space before a text. The BPE does not split it into words."""
    pieces = ["<unk>", *"\u2581abelo\n", "\u2581a", "ab", "aa", "aaa", "ll", "\u2581\u2581"]
    merges = [("a", "a"), ("\u2581", "a"), ("a", "b"), ("aa", "a"), ("l", "l"), ("\u2581", "\u2581")]
    backend = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>")
        if bpe
        else models.Unigram([(piece, -1.0 - len(piece) / 7) for piece in pieces], unk_id=0)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=not bpe)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, eos_token="<|im_end|>")


@pytest.mark.parametrize(
    "tokenizer", [TOKENIZER, *map(metaspace_tokenizer, (True, False))], ids=["bytes", "bpe", "unigram"]
)
def test_long_rows_get_the_tokens_that_they_would_get_whole(tmp_path, monkeypatch, tokenizer):
    draw = random.Random(0)
    pieces = ["Hello", " world", " a", "ab", "\n", "\n\n", "   ", "é", "😀", "12", "<|im_end|>", "a" * 40]

    def text():
        return "b" + "".join(draw.choices(draw.sample(pieces, draw.randint(1, 9)), k=draw.choice([2, 30, 1500])))

    chats = [[user("a"), assistant(text()), user(text()), assistant(text())] for _ in range(30)]
    files = (
        write_jsonl(tmp_path / "a.jsonl", chats),
        write_jsonl(tmp_path / "b.jsonl", [{"text": text()} for _ in chats]),
    )
    results = []
    for window, margin in ((10**9, 1000), (400, 20)):
        monkeypatch.setenv("MESHTUNE_CACHE", str(tmp_path / str(window)))
        monkeypatch.setattr(encoder, "_WINDOW", window)
        monkeypatch.setattr(encoder, "_MARGIN", margin)
        corpora = [load(file, tokenizer=tokenizer, max_length=90) for file in files]
        results.append([(tokens_of(corpus), corpus.train[0].store.summary) for corpus in corpora])
    assert results[0] == results[1]
