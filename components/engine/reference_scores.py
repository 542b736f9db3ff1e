"""The reference model's scores. They are computed before the first step, so that no second model stays in memory."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load, save
from torch import Tensor

from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Scorer
from meshtune.components.errors import UserError

_FILE = "reference_scores.safetensors"
_KEY_BYTES = 16


class ReferenceScores:
    """They go by a sample's tokens, labels and images, and each checkpoint holds them."""

    def __init__(self) -> None:
        self._scores: dict[bytes, NDArray[np.float32]] = {}

    def __call__(self, samples: Sequence[Sample]) -> list[Tensor]:
        return [torch.tensor(self._scores[_key(sample)], dtype=torch.float64) for sample in samples]

    def lacks_any(self, samples: Sequence[Sample]) -> bool:
        return any(_key(sample) not in self._scores for sample in samples)

    def compute(self, batches: Iterable[list[Sample]], score: Scorer) -> None:
        """Whole global batches, which round as they do in training. A sample keeps the first scores that it got."""
        for samples in batches:
            if self.lacks_any(samples):
                for sample, found in zip(samples, score(samples), strict=True):
                    self._scores.setdefault(_key(sample), found.float().numpy())

    def files(self, fingerprint: str) -> dict[str, bytes]:
        """`fingerprint` is the reference model's. A teacher has one too, but no scores."""
        arrays: dict[str, NDArray[Any]] = {
            "fingerprint": np.frombuffer(fingerprint.encode(), np.uint8),
            "keys": np.frombuffer(b"".join(self._scores), np.uint8).reshape(-1, _KEY_BYTES),
            "ends": np.cumsum([len(scores) for scores in self._scores.values()], dtype=np.int64),
            "scores": np.concatenate([np.zeros(0, np.float32), *self._scores.values()]),
        }
        return {_FILE: save(arrays)}

    def restore(self, checkpoint: Path, fingerprint: str, key: str) -> None:
        if not (checkpoint / _FILE).exists():
            return
        arrays = load((checkpoint / _FILE).read_bytes())
        if arrays["fingerprint"].tobytes() != fingerprint.encode():
            raise UserError(
                f"{key}: {checkpoint} was trained against another model. Name that one to go on. "
                "For a new run, choose another output_dir or add --overwrite."
            )
        self._scores = dict(
            zip(map(bytes, arrays["keys"]), np.split(arrays["scores"], arrays["ends"])[:-1], strict=True)
        )


def _key(sample: Sample) -> bytes:
    images = "".join(image.digest for image in sample.images).encode()
    return hashlib.blake2b(
        sample.input_ids.tobytes() + sample.labels.tobytes() + images, digest_size=_KEY_BYTES
    ).digest()
