"""compare_runs.py MODEL EXPECTED FOUND: fails unless two runs from MODEL agree in loss, norm and final weights."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


def column(run, key):
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


if __name__ == "__main__":
    model, expected, found = map(Path, sys.argv[1:])
    for key in ("step", "lr", "num_tokens", "num_label_tokens"):
        np.testing.assert_array_equal(column(found, key), column(expected, key), err_msg=key)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(found, key), column(expected, key), rtol=1e-5, equal_nan=False, err_msg=key)
    update = np.linalg.norm(weights(expected / "final") - weights(model))
    error = np.linalg.norm(weights(expected / "final") - weights(found / "final"))
    assert error < 2e-3 * update, f"the final weights differ by {error / update:.1e} of the update"
