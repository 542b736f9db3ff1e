import json

import numpy as np
import pytest
import torch

from tests import reference
from tests.harness import Job
from tests.tiny_models import VOCAB_SIZE

NEW_TOKENS = 6
STOPS = list(range(2, 20))  # So many that a random model's replies have all lengths.
REWARDS = """
def large_ids(completion_ids, bonus, **_):
    return [0.25 if bonus is None else bonus + sum(ids) % 7 / 3 for ids, bonus in zip(completion_ids, bonus)]

def constant(completions):
    return [0.1] * len(completions)
"""


def prompts(count, seed=0):
    """All start alike, and some go on alike. Every third one's replies all get the same reward."""
    generator = np.random.default_rng(seed)
    own = [generator.integers(0, VOCAB_SIZE, generator.integers(1, 9)).tolist() for _ in range(count)]
    return [
        {"input_ids": [5, 6, 7, 8][: 2 + index % 3] + ids, "bonus": None if index % 3 == 1 else index}
        for index, ids in enumerate(own)
    ]


def with_stops(job, stops=STOPS):
    (job.model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return job


def grpo_job(folder, model="llama", rows=None, **changes):
    """Two steps, of three prompts and of two, with four rollouts each."""
    job = with_stops(Job.create(folder, model, rows or prompts(5), batch_size=3, **changes))
    (folder / "rewards.py").write_text(REWARDS)
    method = {"name": "grpo", "rewards": f"{folder}/rewards.py:large_ids", "num_generations": 4}
    job.yaml.write_text(f"{job.yaml.read_text()}method: {method}\ngeneration: {{max_new_tokens: {NEW_TOKENS}}}\n")
    return job


def stored_rollouts(job, output=None):
    files = sorted((output or job.output).glob("rollouts/*"), key=lambda path: int(path.stem.removeprefix("step_")))
    return [list(map(json.loads, path.read_text().splitlines())) for path in files]


def assert_replays(found, expected, case=""):
    """GRPO's loss may be 0, so it is measured against its terms, which are about 1."""
    assert found.losses == pytest.approx(expected.losses, rel=1e-5, abs=1e-6), case
    assert found.norms == pytest.approx(expected.norms, rel=reference.GRADIENT_TOLERANCE), case
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert max(reference.gradient_errors(ours, theirs).values()) <= reference.GRADIENT_TOLERANCE, case
    assert reference.update_error(found, expected) <= reference.UPDATE_TOLERANCE, case


def stock_greedy(model, prompt, limit, stops):
    ids = torch.tensor([list(prompt)])
    options = {"max_new_tokens": limit, "eos_token_id": list(stops) or None, "pad_token_id": 0, "do_sample": False}
    return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
