"""Runs every L2_*.sh. They share one scratch folder, so that the model and the one-device run are made once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sweeps import exhaustive

FOLDER = Path(__file__).parent
SCRIPTS = sorted(script.stem for script in FOLDER.glob("L2_*.sh"))
# Most of a script's time goes on each rank's imports, so on the CPU only these start their ranks through torchrun.
THROUGH_TORCHRUN = ("L2_FSDP2_DP2", "L2_MegatronFSDP_TP2", "L2_kill_and_resume_on_another_layout")
# The unit tests have the other scripts' layouts too. These add the failures that NeMo Automodel has had: Megatron-FSDP
# with either TP plan, and context parallelism with several samples in a micro-batch, also in a pipeline.
IN_MAKE_TEST = (
    *THROUGH_TORCHRUN,
    *("L2_MegatronFSDP_TP2_HF_plan", "L2_FSDP2_CP2_MBS2", "L2_MegatronFSDP_CP2_MBS4"),
    "L2_FSDP2_PP2_interleaved_CP2_MBS2",
)


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("L2")


@pytest.mark.uses_gpu_if_any
@pytest.mark.parametrize("script", [*IN_MAKE_TEST, *exhaustive(*(one for one in SCRIPTS if one not in IN_MAKE_TEST))])
def test_script(script, scratch):
    environment = os.environ | {"PYTHON": sys.executable, "L2_SCRATCH": str(scratch)}
    if script not in THROUGH_TORCHRUN:
        environment["L2_FORK_RANKS"] = "1"
    with subprocess.Popen(["bash", FOLDER / f"{script}.sh"], env=environment, start_new_session=True) as shell:
        try:
            if (code := shell.wait(timeout=400)) == 77:
                pytest.skip("needs more GPUs")
            assert code == 0
        finally:
            if shell.returncode is None:
                os.killpg(shell.pid, signal.SIGTERM)
