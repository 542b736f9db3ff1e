"""Trainers in processes of their own that take one step at a time, so that a machine's drift hits all of them alike."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from meshtune.components.config.schema import Config
from meshtune.components.launch.allocator import peak_memory_gib
from meshtune.components.model.source import ModelSource
from meshtune.components.parallel.mesh import local_device
from meshtune.recipes.trainer import Trainer

# The second step is the first with the optimizer's state in memory.
WARM_UP_STEPS = 2


class Turn:
    """The worker's end. It is idle from `end` until `wait` returns."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def wait(self) -> None:
        self._pipe.recv()
        self._started = now()

    def end(self, **facts: Any) -> None:
        self._pipe.send({"seconds": now() - self._started, "memory": peak_memory_gib(local_device()), **facts})


@contextmanager
def worker(function: Callable[..., None], *arguments: Any) -> Iterator[Callable[[], dict[str, Any]]]:
    """Yields a function that lets the worker have one turn. Its first turn is for setting up."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=function, args=(Turn(theirs), *arguments))
    process.start()
    theirs.close()

    def one_turn() -> dict[str, Any]:
        ours.send(None)
        return ours.recv()

    try:
        yield one_turn
    finally:
        process.kill()
        process.join()


def meshtune_steps(turn: Turn, config: Config) -> None:
    turn.wait()
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    adapters = {
        name: trainer.engine.sharder.whole(name).cpu().numpy()
        for name in trainer.engine.sharder.trainable
        if config.peft or name == "score.weight"
    }
    started = now()
    trainer.load_reference()
    turn.end(adapters=adapters, reference_seconds=now() - started)
    for step in range(1, trainer.total_steps + 1):
        turn.wait()
        result = trainer.compute_gradients(step)
        trainer.apply_gradients(step, result)
        turn.end(**result._asdict())


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_peak(dtype: torch.dtype) -> float:
    """FLOP/s of a large square matmul, at this moment."""
    device = local_device()
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    product = matrix @ matrix
    started = now()
    for _ in range(5):
        torch.mm(matrix, matrix, out=product)
    return 5 * 2 * size**3 / (now() - started)
