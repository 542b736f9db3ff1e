"""SIGKILL at seeded random moments of a run that saves at every step:  python -m tests.functional_tests.random_kills 50

After each kill the same command runs again. It has to go on from the newest whole checkpoint, and to end with the
unbroken run's weights and metrics, bit for bit.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from meshtune.recipes.trainer import Trainer
from tests.harness import Job, results
from tests.ranks import run_on_ranks, started_ranks

OVERRIDES = "step_scheduler.ckpt_every_steps=1 step_scheduler.max_steps=5 dataset.shuffle=true"


def wait_for(path, seconds=60):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.0005)


def phase_at_kill(output):
    if (output / "final").exists():
        return "after export"
    if (output / ".final.partial").exists():
        return "exporting"
    if any(output.glob("checkpoints/.step_*")):
        return "saving or pruning"
    return "between saves" if any(output.glob("checkpoints/step_*")) else "before the first save"


def steps_trained(job):
    steps, compute = [], Trainer.compute_gradients
    Trainer.compute_gradients = lambda trainer, step: steps.append(step) or compute(trainer, step)
    job.run(OVERRIDES)
    return steps


def survive_kills(job, world_size, kills, seed):
    """Returns how many kills fell in each phase."""
    generator, phases = random.Random(seed), Counter()
    with started_ranks(world_size, job.run, OVERRIDES) as (ranks, _):
        wait_for(job.output / "config.yaml")
        started = time.monotonic()
        ranks[0].join(120)
        duration = time.monotonic() - started
    expected = results(job)
    for kill in range(kills):
        # The export is too short for a moment drawn from the whole run to fall in it often.
        trigger, window = ("checkpoints/step_5", duration / 10) if kill % 4 == 3 else ("config.yaml", duration)
        delay = generator.uniform(0, window)
        # The duration was measured under another load, and so the run may be over before its kill.
        for share in (1, 1 / 2, 1 / 8, 0) if trigger == "config.yaml" else (1,):
            shutil.rmtree(job.output)
            with started_ranks(world_size, job.run, OVERRIDES):
                wait_for(job.output / trigger)
                time.sleep(share * delay)
            if (phase := phase_at_kill(job.output)) != "after export":
                break
        phases[phase] += 1
        saved = max((int(path.name.removeprefix("step_")) for path in job.output.glob("checkpoints/step_*")), default=0)
        assert run_on_ranks(world_size, steps_trained, job)[0] == list(range(saved + 1, 6)), f"kill {kill}, {phase}"
        assert results(job) == expected, f"kill {kill} on {world_size} ranks"
    return phases


if __name__ == "__main__":
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MESHTUNE_CACHE"] = scratch
            print(f"{size} rank(s):", dict(survive_kills(Job.create(Path(scratch)), size, int(sys.argv[1]) // 2, size)))
