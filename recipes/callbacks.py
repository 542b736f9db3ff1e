"""The caller's functions that get each line of metrics."""

from collections.abc import Callable, Sequence

from meshtune.components.errors import RunError
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.run.metrics import Metrics

Callback = Callable[[dict[str, float]], object]


def call_back(callbacks: Sequence[Callback], metrics: Metrics, mesh: Mesh) -> None:
    """A collective, so that a rank's failure does not leave the others waiting for it in the next step."""
    try:
        for callback in callbacks:
            callback(dict(metrics))
    except BaseException:
        mesh.max(True)
        raise
    if any(mesh.max(False)):
        raise RunError("A callback has failed on rank 0, so the run ends.")
