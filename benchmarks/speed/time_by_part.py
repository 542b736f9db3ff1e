"""Where the time of a step on the CPU goes.

python benchmarks/speed/time_by_part.py DATA_FOLDER [--workload gsm8k] [a.b=value ...]

torch.profiler's own records split the heap, and it would then charge the page faults to the operations.
"""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from turns import WARM_UP_STEPS
from workloads import WORKLOADS, argument_parser, workload_config

from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer


class Timer(TorchDispatchMode):
    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self._rank = rank
        self.seconds: dict[str, float] = defaultdict(float)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs or {})
        seconds = time.perf_counter() - started
        sizes = {size for given in args if isinstance(given, Tensor) for size in given.shape}
        self.seconds[self._part(function.overloadpacket.__name__, sizes)] += seconds
        return result

    def _part(self, name: str, sizes: set[int]) -> str:
        if name in ("mm", "addmm", "addmm_", "_linear_pointwise"):
            return "adapters' matmuls" if self._rank in sizes else "large matmuls"
        return "attention" if any(word in name for word in ("bmm", "softmax", "flash")) else "other"


def main() -> None:
    arguments, overrides = argument_parser(__doc__).parse_known_args()
    for name in arguments.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            config = workload_config(name, arguments.data, arguments.model, Path(folder), overrides)
        trainer = Trainer(config, ModelSource.open(config.model))
        trainer.load_initial_weights()
        for step in range(1, WARM_UP_STEPS + 2):
            with Timer(config.peft and config.peft.dim) as timer:
                trainer.apply_gradients(step, trainer.compute_gradients(step))
        total = sum(timer.seconds.values())
        print(f"{name}:", ", ".join(f"{part} {seconds / total:.0%}" for part, seconds in sorted(timer.seconds.items())))
        del trainer


if __name__ == "__main__":
    main()
