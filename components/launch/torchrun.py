"""`--nproc-per-node`: run the same command on several local ranks."""

import logging
import os
import signal
from collections.abc import Sequence

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from meshtune.components.errors import RunError
from meshtune.components.launch.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)


def launch(ranks: int, words: Sequence[str], timeout_minutes: float) -> int:
    """Run `meshtune WORDS` under torchrun, and return the exit code."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # The ranks explain their own failures; torchrun's account of them would bury that.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    arguments = torchrun.parse_args([*options, "--module", "--", "meshtune", *words])
    # By default torchrun dies of SIGUSR1, and kills its ranks 30 seconds after SIGTERM, perhaps while they save.
    # These are its --signals-to-handle and --shutdown-timeout, set so that a torch without them does not refuse.
    arguments.signals_to_handle = ",".join([*(number.name for number in STOP_SIGNALS), "SIGHUP", "SIGQUIT"])
    if not hasattr(arguments, "shutdown_timeout"):
        logger.info("This torch gives the ranks only 30 seconds to save after a signal.")
    arguments.shutdown_timeout = round(timeout_minutes * 60)
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # SIGTERM is how torchrun ends the rest.
                raise RunError(f"Rank {rank} was killed by {failure.signal_name()}, so all ranks were ended.") from None
        return max(1, *(failure.exitcode for failure in error.failures.values()))
    except SignalException as error:
        return 128 + error.sigval
    return 0
