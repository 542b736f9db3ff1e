"""The page as Chromium shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from meshtune.components.report.run import Facts
from meshtune.recipes.report import compare_runs
from tests.unit_tests.report.pages import write_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = """'"></pre></title></script><img src=x.png><script>window.ran = true</script> {{ 7 * 7 }} &amp;"""
STEPS, SPIKE = 100_000, 61_234

LOOK = """<script>
const plot = document.querySelector(".plot"), area = plot.getBoundingClientRect();
const down = (path) => (path.getBoundingClientRect().top - area.top) / area.height;
plot.dispatchEvent(new PointerEvent("pointermove", { clientX: area.left + 0.6123 * area.width }));
document.body.textContent = JSON.stringify({
  ran: Boolean(window.ran),
  images: document.images.length,
  requests: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  text: document.body.textContent,
  ticks: [...plot.querySelectorAll(".y")].map((tick) => tick.textContent),
  bandTops: [...plot.querySelectorAll(".band")].map(down),
  strokes: [...plot.querySelectorAll(".line")].map((line) => getComputedStyle(line).stroke),
  reading: [...plot.querySelector(".reading").childNodes].map((line) => line.textContent),
});
</script>"""


def look_at(report):
    report.write_text(report.read_text() + LOOK)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={report.parent}/profile", "--window-size=1200,900"]
    flags += [f"--disable-{name}" for name in quiet] + ["--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium refuses to run as root with it.
    shown = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", report.as_uri()], capture_output=True, check=True, text=True
    )
    return json.loads(html.unescape(re.search(r"<body>(\{.*\})", shown.stdout)[1]))


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH; on Debian: apt-get install chromium")
def test_long_runs_keep_their_spike_and_users_text_stays_text(tmp_path):
    name = "<img src=x.png>'\""
    calm = write_run(tmp_path / "calm", [2.0] * STEPS)
    losses = [1000.0 if step == SPIKE else 2.0 for step in range(1, STEPS + 1)]
    spiky = write_run(tmp_path / name, losses, dataset={"path": "rows.csv", "system": MARKUP})
    with (spiky / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 1, f"key {MARKUP}": 1}), file=file)
    sample = [(f"prompt {MARKUP}", False), (f"reply {MARKUP}", True)]
    data = [(f"file {MARKUP}", {"rows": 1})]
    Facts("failed", f"reason {MARKUP}", data=data, sample=sample).write(spiky / "run_facts.json")
    report = tmp_path / "report.html"
    compare_runs([calm, spiky], report)
    assert report.stat().st_size < 200_000

    seen = look_at(report)
    assert (seen["ran"], seen["images"], seen["requests"], seen["overflows"]) == (False, 0, 0, False)
    for place in ("key ", "prompt ", "reply ", "file ", "reason ", "dataset.system"):
        assert place + MARKUP in seen["text"]
    assert seen["ticks"] == ["1", "10", "100", "1k"]
    assert seen["bandTops"] == pytest.approx([0.9, 0], abs=0.02)
    assert len(set(seen["strokes"]) - {"none"}) == 2
    assert seen["reading"] == ["steps 61123 to 61456", "calm: 2", f"{name}: 4.988 (2 to 1,000)"]
