"""The text of an sbatch script: one torchrun agent per node, and a requeue after the time-limit signal."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

from meshtune.components.config.slurm import SECRET_NAME, SlurmConfig
from meshtune.components.errors import UserError

_SHORTEST_SECRET = 8
_SCRIPT = """\
#!/bin/bash
# Written by `meshtune slurm`. It holds the whole config, so later edits to the YAML file do not reach this job.
{directives}

set -euo pipefail
cd {working_folder}
{exports}output_dir={output_dir}
job_dir={job_dir}
config=$job_dir/$SLURM_JOB_ID.yaml
mkdir -p "$output_dir" "$job_dir"{make_hf_home}
cat > "$config" <<'END_OF_CONFIG'
{config}END_OF_CONFIG

checkpoints() {{ echo "$output_dir"/checkpoints/step_*; }}
before=$(checkpoints)
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each task is a torchrun agent, which starts its node's ranks. Some images' hooks set RANK as if it were one itself.
status=0
# shellcheck disable=SC2016
srun {srun_options} \\
    bash -c 'unset RANK LOCAL_RANK WORLD_SIZE; exec "$@" --node-rank="$SLURM_NODEID"' meshtune \\
    {python} -m meshtune train --config "$config" --nnodes={nodes} --nproc-per-node={ranks} \\
    --master-addr="${{hosts[0]}}" --master-port={port} || status=$?
{requeue}exit "$status"
"""
_REQUEUE = f"""
# Slurm's signal before the time limit makes the ranks save and exit with this status.
if ((status == {128 + signal.SIGUSR1})); then
    if [[ $(checkpoints) != "$before" ]]; then
        echo "Requeueing job $SLURM_JOB_ID to go on from its checkpoint."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeued: this job saved no checkpoint, so the next would get no further. Raise slurm.time."
    fi
fi
"""


def job_folder(slurm: SlurmConfig, output_dir: str) -> Path:
    return _absolute(slurm.job_dir) if slurm.job_dir else _absolute(output_dir) / "slurm"


def sbatch_script(slurm: SlurmConfig, output_dir: str, config_yaml: str) -> str:
    """No line of `config_yaml` can end its here-document, because only top-level keys are not indented."""
    output, job_dir = _absolute(output_dir), job_folder(slurm, output_dir)
    hf_home = [_absolute(slurm.hf_home)] if slurm.hf_home else []
    variables = ({"HF_HOME": str(hf_home[0])} if hf_home else {}) | slurm.env_vars
    script = _SCRIPT.format(
        directives="\n".join(_directives(slurm, output, job_dir)),
        working_folder=_quoted(Path.cwd()),
        exports="".join(f"export {name}={_quoted(value)}\n" for name, value in variables.items()),
        output_dir=_quoted(output),
        job_dir=_quoted(job_dir),
        make_hf_home=' "$HF_HOME"' if hf_home else "",
        config=config_yaml,
        srun_options=shlex.join(_srun_options(slurm, [Path.cwd(), output, job_dir, *hf_home])),
        python=_quoted(slurm.python or ("python3" if slurm.container_image else sys.executable)),
        nodes=slurm.nodes,
        ranks=slurm.ranks_per_node,
        port=slurm.master_port or "$((20000 + SLURM_JOB_ID % 10000))",
        requeue=_REQUEUE if slurm.requeue else "",
    )
    _check_holds_no_secret(script)
    return script


def _directives(slurm: SlurmConfig, output: Path, job_dir: Path) -> list[str]:
    options: dict[str, object] = {
        "job-name": slurm.job_name or output.name,
        "account": slurm.account,
        "partition": slurm.partition,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus_per_node,
        "cpus-per-task": slurm.cpus_per_node,
        "exclusive": slurm.cpus_per_node is None,
        "time": slurm.time,
        "signal": f"USR1@{slurm.seconds_to_save}",
        "requeue": slurm.requeue,
        "no-requeue": not slurm.requeue,
        "output": f"{str(job_dir).replace('%', '%%')}/%j.log",
        "open-mode": "append",
    }
    for key, value in slurm.sbatch_options.items():
        if (name := key.replace("_", "-")) in options:
            raise UserError(f"slurm.sbatch_options.{key}: the other keys of `slurm` decide --{name}. Remove it.")
        options[name] = value
    # --exclusive grants a node's CPUs, but only the cluster's default share of its memory.
    if options["exclusive"] and not options.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        options["mem"] = 0
    lines = []
    for name, setting in options.items():
        # sbatch reads these lines itself. It takes quotes as a shell does, but not backslashes and line breaks.
        if not str(setting).isprintable() or "\\" in str(setting):
            raise UserError(f"slurm: sbatch cannot take --{name}={setting!r}. Remove backslashes and line breaks.")
        if setting is not None and setting is not False:
            lines.append(f"#SBATCH --{name}" + ("" if setting is True else f"={_quoted(setting)}"))
    return lines


def _srun_options(slurm: SlurmConfig, folders: list[Path]) -> list[str]:
    # The first agent to exit must not end the others at once: rank 0 may still be writing.
    options = ["--kill-on-bad-exit=0", "--wait=60"]
    if slurm.cpus_per_node:
        options.append(f"--cpus-per-task={slurm.cpus_per_node}")  # Some versions of srun do not inherit it.
    if slurm.container_image:
        outermost = [folder for folder in dict.fromkeys(folders) if not set(folder.parents) & set(folders)]
        if unfit := [folder for folder in outermost if re.search("[:,]", str(folder))]:
            raise UserError(f"slurm.container_image: pyxis cannot mount {unfit[0]}, which has a comma or a colon.")
        mounts = ",".join([*(f"{folder}:{folder}" for folder in outermost), *slurm.extra_mounts])
        options += [f"--container-image={slurm.container_image}", f"--container-mounts={mounts}"]
        options.append(f"--container-workdir={Path.cwd()}")
    return options


def _check_holds_no_secret(script: str) -> None:
    """Any key can bring one in, as `${oc.env:HF_TOKEN}` does. Slurm keeps scripts where others can read them."""
    found = [
        f"the value of {name}"
        for name, value in os.environ.items()
        if SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET and value in script
    ]
    if re.search(r"://[^\s/:@]+:[^\s/@]+@", script):
        found.append("a URL with a password")
    if found:
        raise UserError(
            f"The config holds {found[0]}, which would be written into the job's script. Take it out: "
            "the job inherits the environment that it is submitted from."
        )


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _quoted(value: object) -> str:
    return shlex.quote(str(value).lower() if isinstance(value, bool) else str(value))
