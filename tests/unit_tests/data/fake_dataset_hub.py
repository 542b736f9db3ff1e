"""The fake hub, with its repository as a dataset."""

import re
from contextlib import contextmanager
from urllib.parse import parse_qs

import datasets
import huggingface_hub
import pytest

from tests.unit_tests.model.fake_hub import NAME, FakeHub


class FakeDatasetHub(FakeHub):
    bytes_sent = 0

    def shards_fetched(self):
        return sorted({path.rpartition("/")[2] for path in self.downloaded() if not path.endswith("README.md")})

    @contextmanager
    def serving(self, cache):
        with super().serving(cache), pytest.MonkeyPatch.context() as patch:
            patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache / "datasets")
            for switch in ("HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):
                patch.setattr(datasets.config, switch, False)
            huggingface_hub.get_session().event_hooks["request"].append(lambda asked: setattr(self, "_asked", asked))
            huggingface_hub.HfFileSystem.clear_instance_cache()
            yield self

    def _answer(self, method, path):
        path = re.sub(r"^(/api)?/datasets", "", path)
        path += "/revision/main" * (path == f"/{NAME}")
        status, answer = super()._answer(method, path.replace("/paths-info/", "/tree/"))
        if method == "POST" and status == 200:
            wanted = parse_qs(self._asked.content.decode())["paths"]
            return status, {"json": [entry for entry in answer["json"] if entry["path"] in wanted]}
        if re.search("/tree/[^/]+/.", path):  # The repository has no folders.
            return 404, {"headers": {"X-Error-Code": "EntryNotFound"}}
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self._asked.headers.get("range", ""))):
            status, answer = 206, {"content": answer["content"][int(span[1]) : int(span[2]) + 1]}
        self.bytes_sent += len(answer.get("content", b""))
        return status, answer
