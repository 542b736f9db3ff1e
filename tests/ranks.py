"""Running a function on several gloo ranks. They are forked from a server that has done the slow imports."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


@contextmanager
def started_ranks(world_size, function, *arguments):
    """Yields the processes and the folder of their results. Those still running afterwards get SIGKILL."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, environment = Path(scratch), dict(os.environ)
        ranks = [
            _context.Process(target=_rank_main, args=(rank, world_size, folder, environment, function, arguments))
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.start()
        try:
            yield ranks, folder
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.join()


def run_on_ranks(world_size, function, *arguments, timeout=300):
    """Each rank's result. Fails as soon as one rank does, or after `timeout` seconds."""
    with started_ranks(world_size, function, *arguments) as (ranks, folder):
        deadline = time.monotonic() + timeout
        while (running := [rank for rank in ranks if rank.exitcode is None]) and not any(r.exitcode for r in ranks):
            assert wait([rank.sentinel for rank in running], deadline - time.monotonic()), "the ranks hang"
        errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        assert [rank.exitcode for rank in ranks] == [0] * world_size
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def run_in_fresh_process(function, *arguments):
    """For code that makes its own process group, or that must not touch this process's CUDA state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _rank_main(rank, world_size, folder, environment, function, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    code = 0
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        code = 1
    sys.stdout.flush()
    os._exit(code)
