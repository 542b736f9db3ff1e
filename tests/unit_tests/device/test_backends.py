"""What the environment or the calling program has asked of torch changes no result, and is still there afterwards."""

import contextlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshtune import load_config
from meshtune.components.device.backends import own_backends
from meshtune.components.model.language_model import ForwardPath
from meshtune.recipes.choices import compute_dtype
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import record
from tests.ranks import run_on_ranks

backends = torch.backends
SETTINGS = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)


class CoarseMatmuls(TorchDispatchMode):
    """Rounds the factors whenever torch's settings allow it, as a GPU does and most CPUs do not."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_allowed = backends.cuda.matmul.fp32_precision == "tf32"
        if is_allowed and function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
            args = (*args[:-2], *(factor.bfloat16().to(factor.dtype) for factor in args[-2:]))
        return function(*args, **kwargs or {})


def train_at_medium_precision(job, cases):
    torch.set_float32_matmul_precision("medium")
    with CoarseMatmuls():
        assert not torch.equal(torch.full((2, 2), 1.001) @ torch.eye(2), torch.full((2, 2), 1.001))
        trainers = [job.trainer(case) for case in cases]
        traces = list(map(record, trainers))
        config = load_config(job.yaml, cases[-1].split())
        assert verify(config, steps=1, tolerance=1e-5)
        paths = [*(trainer.engine.model.path for trainer in trainers), Estimator(config, "cpu").model.path]
    assert paths == [ForwardPath()] * len(paths)
    assert torch.get_float32_matmul_precision() == "medium"
    return traces


def test_an_fp32_run_keeps_its_fast_path_its_layouts_and_its_result(job):
    cases = ["distributed.cp_size=2", "distributed.pp_size=2", "distributed.tp_size=2"]
    for trace in run_on_ranks(2, train_at_medium_precision, job, cases)[0]:
        reference.assert_same_training(trace, job.expected())


def test_a_callers_autocast_does_not_reach_the_run(job):
    with torch.autocast("cpu", torch.bfloat16):
        trace = job.trace()
        assert torch.is_autocast_enabled("cpu")
    reference.assert_same_training(trace, job.expected())


def state():
    found = [setting.fp32_precision for setting in SETTINGS]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):  # Where torch's two ways of setting it have been mixed.
            found.append(read())
    return [*found, backends.cuda.cudnn_sdp_enabled(), os.environ.get("NVIDIA_TF32_OVERRIDE")]


def states_around_a_failing_run():
    changes = [
        lambda: None,
        partial(setattr, backends, "fp32_precision", "tf32"),
        partial(setattr, backends, "fp32_precision", "none"),
        partial(setattr, backends.cuda.matmul, "allow_tf32", True),
        partial(setattr, backends.mkldnn.conv, "fp32_precision", "bf16"),
        partial(setattr, backends.cudnn, "allow_tf32", False),
        partial(os.environ.update, NVIDIA_TF32_OVERRIDE="1"),
    ]
    for change in changes:
        change()
        before = state()
        with contextlib.suppress(KeyError), own_backends():
            *precisions, matmuls, cudnn_tf32, cudnn_attention, override = state()
            raise KeyError
        assert set(precisions) <= {"ieee", "none"}
        assert (matmuls, cudnn_tf32, cudnn_attention, override) == ("highest", False, False, None)
        assert state() == before


def test_each_way_of_asking_for_tf32_is_overruled_and_put_back():
    run_on_ranks(1, states_around_a_failing_run)


def test_the_variable_of_nvidias_containers_is_overruled():
    script = """
import torch
from meshtune.components.device.backends import own_backends
assert torch.backends.cuda.matmul.allow_tf32
with own_backends():
    assert not torch.backends.cuda.matmul.allow_tf32
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}, check=True
    )


@pytest.mark.parametrize(
    ("precision", "has_bf16", "dtype", "warning"),
    [
        ("auto", True, torch.bfloat16, ""),
        ("auto", False, torch.float32, "computes in fp32"),
        ("bf16", False, torch.bfloat16, "emulated"),
        ("fp32", False, torch.float32, ""),
    ],
)
def test_auto_is_bf16_only_on_a_card_that_has_it(job, monkeypatch, caplog, precision, has_bf16, dtype, warning):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: has_bf16 or including_emulation
    )
    assert compute_dtype(load_config(job.yaml, [f"precision={precision}"]), "cuda") == dtype
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
