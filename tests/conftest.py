import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    os.environ["MESHTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
