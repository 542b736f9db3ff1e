"""compare_runs.py MODEL EXPECTED FOUND PRECISION: fails unless two runs agree in loss, norm and final weights."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

# For the loss, the norm and the weights' update. Two layouts round differently in bf16.
TOLERANCES = {"fp32": (1e-5, 1e-5, 2e-3), "bf16": (3e-3, 2e-2, 6e-2)}


def column(run, key):
    return [json.loads(line)[key] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


if __name__ == "__main__":
    model, expected, found = map(Path, sys.argv[1:4])
    of_loss, of_norm, of_update = TOLERANCES[sys.argv[4]]
    for key in ("step", "lr", "num_tokens", "num_label_tokens"):
        np.testing.assert_array_equal(column(found, key), column(expected, key), err_msg=key)
    for key, limit in (("loss", of_loss), ("grad_norm", of_norm)):
        np.testing.assert_allclose(column(found, key), column(expected, key), rtol=limit, equal_nan=False, err_msg=key)
    update = np.linalg.norm(weights(expected / "final") - weights(model))
    error = np.linalg.norm(weights(expected / "final") - weights(found / "final"))
    assert error < of_update * update, f"the final weights differ by {error / update:.1e} of the update"
