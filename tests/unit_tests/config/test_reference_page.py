import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "docs/write_config_reference.py"


def test_the_config_reference_is_up_to_date():
    script = runpy.run_path(str(SCRIPT))
    page = script["reference"]()
    assert "| `global_batch_size` | integer | `32` | Samples per optimizer step" in page
    assert script["PAGE"].read_text(encoding="utf-8") == page, f"Run: python docs/{SCRIPT.name}"
