"""`meshtune slurm`: submit a run as a Slurm job, or print the job's script."""

import logging
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from meshtune.components.config.loader import to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.config.slurm import SlurmConfig
from meshtune.components.errors import UserError
from meshtune.components.launch.sbatch import job_folder, sbatch_script

logger = logging.getLogger(__name__)


def submit(configs: Sequence[Config], dry_run: bool) -> None:
    """One job per config. All are checked before the first is submitted."""
    scripts = [_script(config) for config in configs]
    for config, script in zip(configs, scripts, strict=True):
        slurm = config.slurm or SlurmConfig()
        folder = job_folder(slurm, config.output_dir)
        if dry_run:
            sys.stdout.write(script)
            if not folder.is_dir():
                logger.info("If you submit this yourself, create %s first: Slurm writes the log there.", folder)
        else:
            _sbatch(script, slurm, folder)


def _sbatch(script: str, slurm: SlurmConfig, folder: Path) -> None:
    if shutil.which("sbatch") is None:
        raise UserError("There is no sbatch here. Run this on a login node, or add --dry-run to print the script.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"slurm.job_dir: cannot create {folder}: {error.strerror}.") from None
    result = subprocess.run(["sbatch", "--parsable"], input=script, text=True, capture_output=True)
    if result.returncode:
        raise UserError(f"Slurm refused the job. Check the `slurm` section.\n{result.stderr.strip()}")
    sys.stderr.write(result.stderr)
    job_id = result.stdout.strip().rpartition("\n")[2].partition(";")[0]  # A cluster's name may follow.
    print(job_id)
    (folder / f"{job_id}.sbatch").write_text(script, encoding="utf-8")
    limit = f"for {slurm.time}" if slurm.time else "with the partition's time limit"
    ranks = f"{slurm.nodes} node(s) x {slurm.ranks_per_node} rank(s)"
    logger.info("Submitted job %s: %s, %s. Its log will be %s.", job_id, ranks, limit, folder / f"{job_id}.log")


def _script(config: Config) -> str:
    """Refuses what would otherwise come to light only after the wait in the queue."""
    slurm = config.slurm or SlurmConfig()
    if config.overwrite:
        raise UserError("overwrite: a requeued job would start afresh each time. Choose another output_dir instead.")
    if slurm.requeue and not config.checkpoint.enabled:
        raise UserError("slurm.requeue needs checkpoint.enabled: true. Set that, or slurm.requeue: false.")
    try:
        config.distributed.resolve_dp_size(slurm.nodes * slurm.ranks_per_node)
    except UserError as error:
        raise UserError(f"{error} Here the world size is slurm.nodes x slurm.ntasks_per_node.") from None
    return sbatch_script(slurm, config.output_dir, to_yaml(config))
