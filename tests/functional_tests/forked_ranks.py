"""forked_ranks.py RANKS SCRIPT [ARGUMENTS...]: what torchrun does on one node, with the slow imports done once."""

import gc
import importlib
import multiprocessing
import os
import runpy
import socket
import sys
from multiprocessing.connection import wait


def run_rank(rank, world_size, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()  # Imports leave little garbage, and looking for it takes a good part of their time.
    for name in ("meshtune.recipes.train", "transformers.models.qwen3.modeling_qwen3", "pandas"):
        importlib.import_module(name)
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("qwen3")
    gc.freeze()
    gc.enable()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    world_size, fork = int(sys.argv[1]), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, world_size, port)) for rank in range(world_size)]
    for rank in ranks:
        rank.start()
    while (running := [rank for rank in ranks if rank.exitcode is None]) and not any(r.exitcode for r in ranks):
        wait([rank.sentinel for rank in running])
    for rank in running:
        rank.kill()
    sys.exit(any(rank.exitcode != 0 for rank in ranks))
