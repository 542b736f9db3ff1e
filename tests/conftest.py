import gc
import logging
import os

import pytest

from tests.harness import Job


def pytest_configure():
    # So that the suite is the same on every CPU. test_onednn.py covers the other library.
    os.environ.setdefault("MESHTUNE_MATMUL", "torch")
    # With more ranks than cores, a message wakes a gloo thread that spins in the place of the rank that it waits for.
    # Under this policy, which all child processes inherit, a woken thread takes its turn.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # Spares every garbage collection a walk over all that has been imported.


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    os.environ["MESHTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _cpu_unless_marked_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("uses_gpu_if_any"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _capture_notes(caplog):
    caplog.set_level(logging.INFO, "meshtune")


@pytest.fixture
def job(tmp_path):
    return Job.create(tmp_path)
