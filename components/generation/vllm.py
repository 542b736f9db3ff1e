"""A sampler that keeps a vLLM server's weights up to date, and has it sample. Only rank 0 talks to the server."""

import shutil
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from meshtune.components.engine.engine import Engine
from meshtune.components.errors import RunError, root_cause
from meshtune.components.generation.requests import Decoding, Reply, Request
from meshtune.components.generation.vllm_server import VllmServer
from meshtune.components.parallel.rank_zero import on_rank_0
from meshtune.components.parallel.sharder import Layers


class Weights(NamedTuple):
    gather: Callable[[], Layers]
    """A collective: every rank has to go through all of it."""
    write: Callable[[Path, Layers], None]


class VllmSampler:
    """Every rank builds it and calls it at the same points, and all of them get the same replies or the same error."""

    def __init__(
        self, server: VllmServer, engine: Engine, folder: Path, model: Weights, adapter: Weights | None
    ) -> None:
        """With `adapter`, `model` is the frozen base. `folder` is the sampler's to fill and to empty."""
        self._server, self._engine, self._folder = server, engine, folder
        self._model, self._adapter = model, adapter
        self._sent: int | None = None
        self._label = ""
        self._on_rank_0 = partial(on_rank_0, engine.mesh)
        self._on_rank_0(server.check)

    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        if not requests:
            return []
        if self._sent != self._engine.weights_version:
            self._sync()
        replies = self._on_rank_0(partial(self._server.replies, requests, decoding))
        self._on_rank_0(partial(self._server.check_label, self._label))
        return replies

    def _sync(self) -> None:
        # The label goes first, so that another run on this server finds out even while the weights are loading.
        self._label = uuid.uuid4().hex[:16]
        self._on_rank_0(partial(self._server.label_weights, self._label))
        # An adapter's base is sent once too: an earlier run may have left its own weights in the server.
        if self._adapter is None or self._sent is None:
            self._send(self._model, self._server.load_model, "model")
            self._on_rank_0(self._empty_folder)
        if self._adapter is not None:  # Its files stay, because the server reads them again if it has dropped it.
            self._send(self._adapter, self._server.load_adapter, "adapter")
        self._on_rank_0(self._server.clear_prefix_cache)
        self._sent = self._engine.weights_version

    def _send(self, weights: Weights, load: Callable[[Path], None], kind: str) -> None:
        # A new name each time, or a network file system may show the server the files of last time.
        layers, folder = weights.gather(), self._folder / f"{kind}-{self._label}"

        def write_and_load() -> None:
            try:
                self._empty_folder()
                folder.mkdir(parents=True)
                weights.write(folder, layers)
            except (OSError, SafetensorError) as error:
                self._empty_folder()
                raise RunError(f"generation.vllm.weights_dir: cannot write {folder}: {root_cause(error)}.") from None
            load(folder)

        self._on_rank_0(write_and_load, layers)

    def _empty_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
