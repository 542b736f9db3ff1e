"""The same samples as ten usual steps and as one step of ten times the size: time, memory and the prefix trees' cost.

python benchmarks/speed/large_batch.py DATA_FOLDER
"""

import tempfile
from pathlib import Path

from turns import WARM_UP_STEPS, Turn, now, worker
from workloads import WORKLOADS, argument_parser, workload_config

from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer

FACTOR = 10


def train_in_steps(turn: Turn, config: Config, count: int) -> None:
    """A turn lasts one micro-batch, because a machine's speed drifts within the large step."""
    turn.wait()
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    for step in range(1, WARM_UP_STEPS + 1):
        trainer.apply_gradients(step, trainer.compute_gradients(step))
    size = FACTOR * config.step_scheduler.global_batch_size // count
    trainer.batches, steps = GlobalBatches(trainer.corpus.train, size, config.seed), range(count + 1, 2 * count + 1)
    started = now()
    micro_batches = sum(len(trainer.engine.splitter.split(trainer.batches[step])[0]) for step in steps)
    turn.end(tree_seconds=now() - started, turns=micro_batches + 1)

    def next_turn(is_last: bool) -> None:
        turn.end()
        turn.wait()

    trainer.engine.sharder.before_micro_batch = next_turn
    turn.wait()
    for step in steps:
        trainer.apply_gradients(step, trainer.compute_gradients(step))
    turn.end()


def main() -> None:
    arguments, overrides = argument_parser(__doc__).parse_known_args()
    print("| Workload | Time per token | Peak memory | Trees, share of a step |\n|---|---|---|---|")
    for name in arguments.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            config = workload_config(name, arguments.data, arguments.model, Path(folder), overrides)
        with worker(train_in_steps, config, FACTOR) as usual, worker(train_in_steps, config, 1) as large:
            plans, turns = (usual(), large()), ([], [])
            order = [(done / plan["turns"], side) for side, plan in enumerate(plans) for done in range(plan["turns"])]
            for _, side in sorted(order):
                turns[side].append((usual, large)[side]())
        seconds = [sum(turn["seconds"] for turn in of_side) for of_side in turns]
        trees = max(plan["tree_seconds"] / total for plan, total in zip(plans, seconds, strict=True))
        memory = turns[1][-1]["memory"] / turns[0][-1]["memory"]
        print(f"| {name} | {seconds[1] / seconds[0]:.2f}x | {memory:.2f}x | {trees:.2%} |", flush=True)


if __name__ == "__main__":
    main()
