"""`run_facts.json`: what a report needs to know beyond the config and the metrics."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from meshtune.components.run import atomic


@dataclass(frozen=True)
class Facts:
    """Every field has a default, since a folder from an earlier release has no such file."""

    outcome: str = ""
    """`running`, `finished`, `stopped` or `failed`. A run that was killed stays `running`."""
    reason: str = ""
    total_steps: int | None = None
    layout: str = ""
    trained_parameters: int | None = None
    data: list[tuple[str, dict[str, int]]] = field(default_factory=list)
    sample_origin: str = ""
    sample: list[tuple[str, bool]] = field(default_factory=list)
    """Stretches of text, each with whether it is labelled."""

    def write(self, path: Path) -> None:
        atomic.write_text(path, json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `ValueError` if the file is damaged."""
        return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))
