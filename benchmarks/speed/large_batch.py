"""Time per token and peak memory when the global batch is ten times as large, and the cost of the prefix tree.

python benchmarks/speed/large_batch.py DATA_FOLDER
"""

import tempfile
from pathlib import Path
from statistics import fmean

from turns import WARM_UP_STEPS, Turn, now, worker
from workloads import WORKLOADS, argument_parser, workload_config

from meshtune.components.config.schema import Config
from meshtune.components.data.global_batch import GlobalBatches
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer


def steps_of_size(turn: Turn, config: Config, factors: list[int]) -> None:
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    for index, factor in enumerate(factors):
        size = factor * config.step_scheduler.global_batch_size
        trainer.batches = GlobalBatches(trainer.corpus.train, size, config.seed)
        step = 2 * index + 1  # Not the one that the trainer has prepared, at another size.
        started = now()
        trainer.splitter.split(trainer.batches[step])
        tree_seconds = now() - started
        turn.wait()
        result = trainer.compute_gradients(step)
        trainer.apply_gradients(step, result)
        turn.end(tokens=result.num_tokens, tree_seconds=tree_seconds)


def main() -> None:
    arguments, overrides = argument_parser(__doc__).parse_known_args()
    # Usual steps come before and after the large one, because a machine's speed drifts.
    before = WARM_UP_STEPS + arguments.steps
    factors = [1] * before + [10] + [1] * arguments.steps
    print("| Workload | Time per token | Peak memory | Tree, share of a step |\n|---|---|---|---|")
    for name in arguments.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            config = workload_config(name, arguments.data, arguments.model, Path(folder), overrides)
        with worker(steps_of_size, config, factors) as one_step:
            steps = [one_step() for _ in factors]
        large = steps.pop(before)
        usual = fmean(step["seconds"] / step["tokens"] for step in steps[WARM_UP_STEPS:])
        tree = max(step["tree_seconds"] / step["seconds"] for step in (large, *steps[WARM_UP_STEPS:]))
        time, memory = large["seconds"] / large["tokens"] / usual, large["memory"] / steps[before - 1]["memory"]
        print(f"| {name} | {time:.2f}x | {memory:.2f}x | {tree:.2%} |", flush=True)


if __name__ == "__main__":
    main()
