import pytest

from meshtune import load_config


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return load_config(tmp_path / "job.yaml", overrides)

    return load
