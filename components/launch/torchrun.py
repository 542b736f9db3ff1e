"""`--nproc-per-node` and `--nnodes`: be this node's torchrun agent, and run the same command on its ranks."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import DistError
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, first_line
from meshtune.components.launch.out_of_memory import after_sigkill
from meshtune.components.launch.process import STOP_SIGNALS

_SECONDS_THAT_SLURM_MAY_SIGNAL_EARLY = 60


class Nodes(NamedTuple):
    total: int
    own: int
    address: str
    """Node 0's, where the agents meet."""
    port: int


class _PatientAgent(LocalElasticAgent):
    """torchrun's own kills its ranks 30 seconds after a signal, perhaps while they save. torch 2.11 has no option."""

    def __init__(self, spec: WorkerSpec, seconds_to_save: int) -> None:
        super().__init__(spec, DefaultLogsSpecs())
        self._seconds_to_save = seconds_to_save

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, *_: Any, **__: Any) -> None:
        if self._pcontext:
            self._pcontext.close(death_sig, self._seconds_to_save)
        super()._shutdown(death_sig)


def launch(ranks: int, nodes: Nodes, words: Sequence[str], config: Config) -> int:
    """Run `meshtune WORDS` on this node's ranks, and return the exit code."""
    timeout_seconds = max(1, round(config.dist_env.timeout_minutes * 60))
    slurm_seconds = config.slurm.seconds_to_save + _SECONDS_THAT_SLURM_MAY_SIGNAL_EARLY if config.slurm else 0
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # The agent passes these on. By default it would die of SIGUSR1.
    signals = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in signals)
    # The ranks explain their own failures; torchrun's account of them would bury that.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        spec = _worker_spec(ranks, nodes, words, timeout_seconds)
        failures = _PatientAgent(spec, max(timeout_seconds, slurm_seconds)).run().failures
    except SignalException as error:
        return 128 + error.sigval
    except DistError as error:
        if nodes.total == 1:
            raise
        raise RunError(f"The nodes did not meet at {nodes.address}:{nodes.port}: {first_line(error)}") from None
    spec.rdzv_handler.shutdown()
    for rank, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # SIGTERM is how the agent ends the rest.
            message = f"Rank {rank} was killed by {failure.signal_name()}, so all ranks were ended."
            advice = f" {after_sigkill(config)}" if failure.exitcode == -signal.SIGKILL else ""
            raise RunError(message + advice)
    return max(1, *(failure.exitcode for failure in failures.values())) if failures else 0


def _worker_spec(ranks: int, nodes: Nodes, words: Sequence[str], timeout_seconds: int) -> WorkerSpec:
    """What torchrun makes of `--standalone`, or of `--nnodes` with a master's address."""
    addresses: dict[str, Any]
    if nodes.total == 1:
        addresses = {"local_addr": "127.0.0.1"}
        meeting = RendezvousParameters("c10d", "localhost:0", str(uuid.uuid4()), 1, 1, **addresses)
    else:
        addresses = {"master_addr": nodes.address, "master_port": nodes.port}
        endpoint, size = f"{nodes.address}:{nodes.port}", nodes.total
        meeting = RendezvousParameters("static", endpoint, "none", size, size, rank=nodes.own, timeout=timeout_seconds)
    return WorkerSpec(
        role="default",
        local_world_size=ranks,
        rdzv_handler=get_rendezvous_handler(meeting),
        entrypoint=os.environ.get("PYTHON_EXEC", sys.executable),
        # The agent takes each word for a `string.Template`.
        args=("-u", "-m", "meshtune", *(word.replace("$", "$$") for word in words)),
        max_restarts=0,
        **addresses,
    )
