"""What a generated sbatch script needs of Slurm, with every node on this machine."""

import os
import re
import signal
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
_COMMANDS = {
    "scontrol": """
        case $1 in
            show) for _ in $(seq "$SLURM_NNODES"); do echo 127.0.0.1; done ;;
            *) echo "$@" >> "$STAND_INS/scontrol.log" ;;
        esac
    """,
    # Like the real one, it exits with the highest status of its tasks.
    "srun": """
        while [[ $1 == --* ]]; do printf '%s\\0' "$1" >> "$STAND_INS/srun.log"; shift; done
        for node in $(seq 0 $((SLURM_NNODES - 1))); do SLURM_NODEID=$node "$@" & tasks+=($!); done
        highest=0
        for task in "${tasks[@]}"; do wait "$task"; status=$?; ((status > highest)) && highest=$status; done
        exit "$highest"
    """,
}


def install(folder, **commands):
    folder.mkdir(exist_ok=True)
    for name, body in (_COMMANDS | commands).items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def run_job(script, folder, **variables):
    """Runs the script as job 7, and returns its result and the commands that it has given scontrol so far."""
    environment = {
        "PATH": install(folder),
        "PYTHONPATH": str(ROOT),
        "STAND_INS": str(folder),
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_NNODES": re.search(r"^#SBATCH --nodes=(\d+)$", script, re.MULTILINE)[1],
        "TIME_LIMIT_SIGNAL": re.search(r"^#SBATCH --signal=(\w+)@", script, re.MULTILINE)[1],
    }
    (folder / "job.sh").write_text(script)
    (folder / "scontrol.log").touch()
    result = subprocess.run(
        ["bash", folder / "job.sh"], env=os.environ | environment | variables, capture_output=True, text=True
    )
    return result, (folder / "scontrol.log").read_text().splitlines()


class AdamWithTimeLimit(torch.optim.AdamW):
    """Has the time limit come in a known step: Slurm signals each of the job's processes, agent and rank alike."""

    steps = 0

    def step(self):
        self.steps += torch.distributed.is_initialized()  # Set-up tries the optimizer out before that.
        if str(self.steps) == os.environ.get("TIME_LIMIT_IN_STEP"):
            for pid in (os.getppid(), os.getpid()):
                os.kill(pid, signal.Signals[f"SIG{os.environ['TIME_LIMIT_SIGNAL']}"])
        return super().step()
