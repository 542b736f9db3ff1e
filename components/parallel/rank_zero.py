"""Work that only rank 0 does, and whose outcome all ranks need."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from meshtune.components.errors import RunError
from meshtune.components.parallel.mesh import Mesh

T = TypeVar("T")


def on_rank_0(mesh: Mesh, work: Callable[[], T], gathering: Iterable[object] = ()) -> T:
    """A collective: every rank gets the result or the error. `gathering` is one that `work` iterates over."""
    result, failure = None, None
    if mesh.rank == 0:
        try:
            result = work()
        except RunError as error:
            failure = error
    for _ in gathering:  # The other ranks' part of it, and what rank 0 has left.
        pass
    result, shared_failure = mesh.share((result, failure))[0]
    if shared_failure:
        raise failure or shared_failure  # The copy has lost its cause.
    return cast(T, result)
