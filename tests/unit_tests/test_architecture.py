"""What docs/architecture.md says of the code, where import-linter cannot hold it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_every_replaced_forward_is_in_one_folder_and_in_the_table():
    sources = [*(ROOT / "components").rglob("*.py"), *(ROOT / "recipes").glob("*.py")]
    replacing = [path for path in sources if re.search(r"\.forward(, [\w\[\]]+)? = ", path.read_text(encoding="utf-8"))]
    assert {path.parent.name for path in replacing} == {"patching"}
    table = PAGE.partition("## Replaced forwards")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+\.py)`", table, re.MULTILINE)) == {path.name for path in replacing}


def test_every_file_that_the_page_names_exists():
    files = [
        path.as_posix()
        for folder in ("components", "recipes", "tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
