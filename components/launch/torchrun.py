"""`--nproc-per-node`: run the same command on several local ranks."""

import logging
import os
from collections.abc import Sequence

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from meshtune.components.errors import RunError


def launch(ranks: int, words: Sequence[str]) -> int:
    """Run `meshtune WORDS` under torchrun, and return the exit code of the rank that failed first."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # The ranks explain their own failures; torchrun's account of them would bury that.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "--module", "--", "meshtune", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RunError(f"Rank {rank} was killed by {failure.signal_name()}, so all ranks were ended.") from None
        return failure.exitcode
    except SignalException as error:
        return 128 + error.sigval
    return 0
