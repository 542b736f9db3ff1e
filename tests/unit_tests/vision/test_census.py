"""One image-text type through the census's own code, and the fault that `verify` alone would pass."""

from benchmarks.census import cells
from benchmarks.census.cells import Outcome, run_cells
from meshtune.components.data import pixels

verify_as_the_census_does = cells._verify


def with_mirrored_images(*arguments):
    load = pixels.load
    pixels.load = lambda *given: load(*given).transpose(0)
    return verify_as_the_census_does(*arguments)


def test_a_type_is_exact_only_on_the_stock_processors_pixels(tmp_path, monkeypatch):
    (cell,) = run_cells(tmp_path, ["llava"], "alone", images=True)
    assert cell.outcome is Outcome.FAST, cell.reason

    monkeypatch.setattr(cells, "_verify", with_mirrored_images)
    (cell,) = run_cells(tmp_path, ["llava"], "alone", images=True)
    assert cell.outcome is Outcome.FAULT and "pixel_values" in cell.reason
