"""The `slurm` section, which only `meshtune slurm` reads."""

from pydantic import PositiveInt

from meshtune.components.config.section import Section


class SlurmConfig(Section):
    nodes: PositiveInt = 1
