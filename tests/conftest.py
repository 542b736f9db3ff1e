import logging
import os

import pytest

from tests.harness import Job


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
