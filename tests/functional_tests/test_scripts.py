"""Runs every L2_*.sh. They share one scratch folder, so that the model and the one-device run are made once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted(Path(__file__).parent.glob("L2_*.sh"))
# Most of a script's time goes on each rank's imports, so on the CPU only these start their ranks through torchrun.
THROUGH_TORCHRUN = ("L2_FSDP2_DP2", "L2_MegatronFSDP_TP2", "L2_kill_and_resume_on_another_layout")


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("L2")


@pytest.mark.uses_gpu_if_any
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script(script, scratch):
    environment = os.environ | {"PYTHON": sys.executable, "L2_SCRATCH": str(scratch)}
    if script.stem not in THROUGH_TORCHRUN:
        environment["L2_FORK_RANKS"] = "1"
    with subprocess.Popen(["bash", script], env=environment, start_new_session=True) as shell:
        try:
            if (code := shell.wait(timeout=400)) == 77:
                pytest.skip("needs more GPUs")
            assert code == 0
        finally:
            if shell.returncode is None:
                os.killpg(shell.pid, signal.SIGTERM)
