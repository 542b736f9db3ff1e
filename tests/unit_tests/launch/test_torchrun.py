import os
import signal

import pytest
from torch.distributed.elastic.multiprocessing.api import PContext

from meshtune import load_config
from meshtune.components.launch.torchrun import Nodes, launch
from tests.functional_tests.slurm_stand_ins import install
from tests.ranks import run_on_ranks

SLOW_TO_SAVE = """
trap 'sleep 0.5; printf %s "$4" > "$(dirname "$0")/saved"; exit 138' USR1
(sleep 0.3; kill -USR1 $PPID) &
for _ in $(seq 200); do sleep 0.05; done
"""
WORD = "dataset.system=$$5 or ${local_rank}"


def launch_and_note_patience(job, overrides):
    close, waits = PContext.close, []

    def noting(context, death_sig=None, timeout=30):
        waits.append(timeout)
        close(context, death_sig, timeout)

    PContext.close = noting
    os.environ["PYTHON_EXEC"] = str(job.folder / "bin/rank")
    return launch(1, Nodes(1, 0, "", 0), [WORD], load_config(job.yaml, overrides)), waits[0]


@pytest.mark.parametrize(("overrides", "seconds"), [([], 600), (["slurm.signal_seconds=1800"], 1860)])
def test_ranks_get_their_words_as_typed_and_the_whole_time_to_save(job, overrides, seconds):
    install(job.folder / "bin", rank=SLOW_TO_SAVE)
    assert run_on_ranks(1, launch_and_note_patience, job, overrides, timeout=60) == [(128 + signal.SIGUSR1, seconds)]
    assert (job.folder / "bin/saved").read_text() == WORD
