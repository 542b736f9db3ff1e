"""`--nproc-per-node` and `--nnodes`: be this node's torchrun agent, and run the same command on its ranks."""

import logging
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, first_line
from meshtune.components.launch.out_of_memory import after_sigkill
from meshtune.components.launch.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)


class Nodes(NamedTuple):
    total: int
    own: int
    address: str
    """Node 0's, where the agents meet."""
    port: int


def launch(ranks: int, nodes: Nodes, words: Sequence[str], config: Config) -> int:
    """Run `meshtune WORDS` under torchrun, and return the exit code."""
    timeout_seconds = max(1, round(config.dist_env.timeout_minutes * 60))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # The ranks explain their own failures; torchrun's account of them would bury that.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr=127.0.0.1"]
    if nodes.total > 1:
        options = [f"--nnodes={nodes.total}", f"--node-rank={nodes.own}", f"--rdzv-conf=timeout={timeout_seconds}"]
        options += [f"--master-addr={nodes.address}", f"--master-port={nodes.port}"]
    arguments = torchrun.parse_args([*options, f"--nproc-per-node={ranks}", "--module", "--", "meshtune", *words])
    # By default torchrun dies of SIGUSR1, and kills its ranks 30 seconds after SIGTERM, perhaps while they save.
    # These are its --signals-to-handle and --shutdown-timeout, set so that a torch without them does not refuse.
    arguments.signals_to_handle = ",".join([*(number.name for number in STOP_SIGNALS), "SIGHUP", "SIGQUIT"])
    if not hasattr(arguments, "shutdown_timeout"):
        logger.info("This torch gives the ranks only 30 seconds to save after a signal.")
    arguments.shutdown_timeout = timeout_seconds
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # SIGTERM is how torchrun ends the rest.
                message = f"Rank {rank} was killed by {failure.signal_name()}, so all ranks were ended."
                advice = f" {after_sigkill(config)}" if failure.exitcode == -signal.SIGKILL else ""
                raise RunError(message + advice) from None
        return max(1, *(failure.exitcode for failure in error.failures.values()))
    except SignalException as error:
        return 128 + error.sigval
    except DistError as error:
        if nodes.total == 1:
            raise
        raise RunError(f"The nodes did not meet at {nodes.address}:{nodes.port}: {first_line(error)}") from None
    return 0
