"""A run's `output_dir`: who may write to it, and what lies where."""

from pathlib import Path

from filelock import FileLock, Timeout

from meshtune.components.checkpoint import atomic
from meshtune.components.errors import UserError

_CONFIG_HEADER = "# The resolved config of a meshtune run. Running it repeats the run.\n"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.final = self.path / "final"
        # The system releases this lock when its process ends, however it ends.
        self._lock = FileLock(self.path / ".lock")

    def check_unused(self) -> None:
        is_users_config = self.config.is_file() and not self.config.read_bytes().startswith(_CONFIG_HEADER.encode())
        has_metrics = self.metrics.is_file() and self.metrics.stat().st_size > 0
        for path, is_taken in (
            (self.final, self.final.exists()),
            (self.metrics, has_metrics),
            (self.config, is_users_config),
        ):
            if is_taken:
                raise UserError(f"{path} exists already. Choose another output_dir, or add --overwrite to replace it.")

    def lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"output_dir: another run is writing to {self.path}. Wait, or choose another.") from None
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None

    def unlock(self) -> None:
        self._lock.release()

    def start(self, config_yaml: str) -> None:
        """Remove what an earlier run wrote, and nothing else."""
        atomic.discard(self.final)
        self.metrics.unlink(missing_ok=True)
        atomic.write_text(self.config, _CONFIG_HEADER + config_yaml)
