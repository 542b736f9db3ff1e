import random
import sys

import pytest

from meshtune import UserError
from meshtune.components.config.loader import to_yaml
from meshtune.components.data.corpus import load_corpus
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.data.helpers import replies_of, tokens_of

CODE = """
import itertools, random, torch

def sums(count, path="none", max_length=0):
    return [{"prompt": f"{n} + 1", "completion": f"{n + 1} {path} {max_length}"} for n in range(count)]

class Shifted:
    def __init__(self, tokenizer, shift=1):
        self.ids, self.shift = torch.tensor([5, 6, 7, tokenizer.eos_token_id]), shift
    def __len__(self):
        return 1
    def __getitem__(self, index):
        labels = self.ids[self.shift : 3 + self.shift].clone()
        labels[0] = -100
        return {"input_ids": self.ids[:3], "labels": labels}

def endless():
    return ({"input_ids": [random.randrange(99), int(torch.randint(99, ()))]} for _ in itertools.count())

def broken():
    yield {"text": "fine"}
    raise KeyError("gone")

def numbers():
    return [1, 2]

def splits():
    return {"train": []}

class Descent(torch.optim.SGD):
    def __init__(self, params, lr, boost):
        super().__init__(params, lr, momentum=boost)

def descent(params, lr, boost):
    return Descent(params, lr, boost)

def two_rates(params, lr):
    return torch.optim.SGD([{"params": params, "lr": lr / 2}])
"""
OURS = "model: {pretrained_model_name_or_path: a/b}\n"
AUTOMODEL = "model: {_target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained, config: a/b}\n"


@pytest.fixture(autouse=True)
def _code_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_code.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_code", None)


def corpus(config):
    sections = config.datasets, (), config.packed_sequence
    return load_corpus(*sections, tokenizer=chat_tokenizer(), vocab_size=384, seed=config.seed)


@pytest.mark.parametrize("target", ["my_code.sums", "my_code.py:sums"])
def test_a_function_gets_the_keys_that_are_not_ours(load, target):
    config = load(OURS + f"dataset: {{_target_: '{target}', count: 5, path: here, limit: 2, max_length: 99}}")
    assert replies_of(corpus(config)) == [["1 here 0<|im_end|>"], ["2 here 0<|im_end|>"]]
    assert load(to_yaml(config)) == config


def test_in_automodels_dialect_it_gets_every_key_of_the_file(load):
    text = AUTOMODEL + "dataset: {_target_: my_code.sums, count: 5, max_length: 3}"
    assert replies_of(corpus(load(text, "--dataset.max_length", "4", "dataset.limit=1"))) == [["1 none 4<|im_end|>"]]


def test_changed_code_is_not_hidden_by_the_cache(load, tmp_path):
    config = load(OURS + "dataset: {_target_: my_code.sums, count: 1}")
    before = replies_of(corpus(config))
    sys.modules["my_code"].sums.__defaults__ = ("there", 0)
    assert (before, replies_of(corpus(config))) == ([["1 none 0<|im_end|>"]], [["1 there 0<|im_end|>"]])


def test_automodels_labels_are_shifted_unless_they_plainly_are_not(load):
    text, eos = AUTOMODEL + "dataset: {_target_: my_code.Shifted}", chat_tokenizer().eos_token_id
    assert tokens_of(corpus(load(text))) == [([5, 6, 7, eos], [-100, -100, 7, eos])]
    assert tokens_of(corpus(load(text, "dataset.shift=0"))) == [([5, 6, 7], [-100, 6, 7])]


def test_random_rows_follow_the_seed_alone(load):
    text, state = OURS + "dataset: {_target_: my_code.endless, limit: 4}", random.getstate()
    first, again, other = (tokens_of(corpus(load(text, f"seed={seed}"))) for seed in (1, 1, 2))
    assert first == again != other and random.getstate() == state


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("my_code.summs", "cannot import 'my_code.summs'"),
        ("no_code.py:sums", "No such file"),
        ("my_code.sums", "missing 1 required positional argument: 'count'"),
        ("my_code.broken", r"KeyError: 'gone' \(.*my_code.py:\d+\)"),
        ("my_code.numbers", "row 1 should be a dict"),
        ("my_code.splits", "rows of one split"),
    ],
)
def test_a_fault_in_the_target_is_the_users(load, target, message):
    with pytest.raises(UserError, match=f"dataset._target_: .*{message}"):
        corpus(load(OURS + f"dataset: {{_target_: '{target}'}}"))


def test_an_optimizer_may_be_a_class_or_a_function_of_ones_own(job):
    section = 'optimizer={{"_target_":"{}","lr":0.1,"{}":0.5}}'
    stock = job.trace(section.format("torch.optim.SGD", "momentum"))
    for target in ("my_code.Descent", "my_code.py:descent"):
        assert job.trace(section.format(target, "boost")).losses == stock.losses
    (message,) = job.refusals(['optimizer={"_target_":"my_code.two_rates"}'])
    assert "rates of its own" in message
