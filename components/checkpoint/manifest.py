"""`manifest.json`: what a checkpoint is, and how to tell that it is whole."""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from meshtune.components.checksums import size_and_checksum
from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.errors import UserError
from meshtune.components.run.folder import MANIFEST

FORMAT_VERSION = 1


class DamagedCheckpointError(UserError):
    """A file is missing, truncated or changed."""


@dataclass(frozen=True)
class Manifest:
    step: int
    total_steps: int
    run_id: str
    attempt: str
    """New with every start. With `step` it tells these weights from those of a rewound run at the same step."""
    config: dict[str, Any]
    """The resolved config."""
    model_fingerprint: str
    data_fingerprint: str
    validation_fingerprint: str
    base_model: str | None
    """Where the frozen weights are: a hub id or an absolute path."""
    block_digests: list[list[str]] = field(default_factory=list)
    """For each dataset that is streamed, as far as it has been read. `data_fingerprint` has only the first block."""
    restored_from: str | None = None
    """The `checkpoint.restore_from` that this line of checkpoints started at."""
    optimizer_values: dict[str, Any] = field(default_factory=dict)
    files: dict[str, list[int]] = field(default_factory=dict)
    """Each file's size and CRC-32."""
    commits: dict[str, str] | None = None
    """The commit of each hub id in the `model` section. None from the first release, which kept no source file."""
    reference_commits: dict[str, str] = field(default_factory=dict)
    """The same for `method.reference`."""
    source_keys: dict[str, str] = field(default_factory=dict)
    """The keys that an export gives to the tensors which the source stores under another name."""
    adapter: str | None = None
    """The adapter of `base_model` that the run started from: a hub id or an absolute path."""
    adapter_settings: dict[str, Any] | None = None
    """The trained adapter's settings that `peft` has no key for."""
    vocab_size: int | None = None
    """With the new tokens. None from the first release, which added none."""
    new_rows: list[int] | None = None
    """The start and the end of the rows that the run set to the mean. Spare ones leave no other trace."""

    @property
    def base_commit(self) -> str | None:
        return (self.commits or {}).get(self.base_model or "")

    @property
    def nf4(self) -> QuantizationConfig | None:
        """How the run held its frozen weights, if in 4 bits."""
        section = self.config.get("quantization")
        return QuantizationConfig.model_validate(section) if section and section["load_in_4bit"] else None

    def write(self, folder: Path) -> None:
        contents = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(contents | {"checksum": _checksum_of(contents)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            contents = json.loads(path.read_bytes())
            if contents["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format version {contents['format_version']}, but this meshtune reads only up to "
                    f"{FORMAT_VERSION}. Upgrade meshtune."
                )
            if contents.pop("checksum") != _checksum_of(contents):
                raise ValueError
            return cls(**{key.name: contents[key.name] for key in fields(cls) if key.name in contents})
        except PermissionError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except (OSError, ValueError, KeyError, TypeError):
            raise DamagedCheckpointError(f"{path} is {'corrupted' if os.path.lexists(path) else 'missing'}") from None

    def damage(self, folder: Path, rank: int, world_size: int) -> str | None:
        """What is wrong with this rank's share of the files, if anything."""
        for name, (size, checksum) in sorted(self.files.items())[rank::world_size]:
            path = folder / name
            if not path.is_file():
                return f"{path} is missing"
            if path.stat().st_size != size:
                return f"{path} has {path.stat().st_size} bytes instead of {size}"
            if size_and_checksum(path) != [size, checksum]:
                return f"{path} is corrupted"
        return None


def _checksum_of(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
