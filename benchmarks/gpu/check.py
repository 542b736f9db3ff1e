"""`make gpu-check`: the GPU tests, then the benchmark, and a report of both. It needs no network.

Each part is a process of its own, so that one that crashes or hangs does not stop the others. The report is written
anew after each. Without a GPU, everything runs on the CPU at toy sizes.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from benchmarks.gpu import kit
from benchmarks.gpu.report import markdown

ROOT = Path(__file__).parents[2]
PACKAGES = ("torch", "triton", "transformers", "peft", "torchao", "megatron-fsdp", "transformer-engine")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", "-p", "xdist.plugin", "--durations=5"]
# In a process of its own, so that this one holds no memory on the card.
DESCRIBE_CARDS = """
import json, torch
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps([{"name": card.name, "gib": card.total_memory / 2**30, "cuda": torch.version.cuda} for card in cards]))
"""


class Part(NamedTuple):
    name: str
    command: list[str]
    minutes: float
    """After which it counts as hanging. An H100 needs a fraction of it."""
    skipped: str | None = None
    environment: tuple[tuple[str, str], ...] = ()


def parts(cards: list[dict[str, Any]], folder: Path) -> Iterator[Part]:
    from benchmarks.gpu.workloads import WORKLOADS  # Needs the kit.

    # Compiling takes most of the tests' time, and it runs on the host.
    workers = min(6, (os.cpu_count() or 1) // 2, int(cards[0]["gib"] // 3)) if cards else 0
    yield Part("tests", [*PYTEST, f"-n={workers}", "tests/gpu_tests", f"--junitxml={folder / 'tests.xml'}"], 20)
    for name, workload in WORKLOADS.items():
        too_small = f"needs {workload.least_gib} GiB" if cards and cards[0]["gib"] < workload.least_gib else None
        for trainer in ("meshtune", "plain"):
            output = folder / f"{name}-{trainer}.json"
            command = [sys.executable, "-m", "benchmarks.gpu.throughput", name, trainer, str(output)]
            yield Part(output.stem, command, 10, too_small)
    for precision in ("fp32", "bf16"):
        name = f"layouts-{precision}"
        command = [*PYTEST, "tests/functional_tests/test_scripts.py", f"--junitxml={folder / name}.xml"]
        environment = ("L2_PRECISION", precision), ("L2_ONLY_ON_GPUS", "1")
        yield Part(name, command, 60, "needs several GPUs" if len(cards) < 2 else None, environment)


def run(part: Part, folder: Path) -> dict[str, Any]:
    result: dict[str, Any] = {"name": part.name, "status": "skipped", "seconds": 0, "note": part.skipped}
    if part.skipped:
        return result
    log, started = folder / f"{part.name}.log", time.monotonic()
    figures, junit = log.with_suffix(".json"), log.with_suffix(".xml")
    for earlier in (figures, junit):
        earlier.unlink(missing_ok=True)
    with log.open("w") as file:
        options: dict[str, Any] = {"stdout": file, "stderr": file, "env": os.environ | dict(part.environment)}
        with subprocess.Popen(part.command, cwd=ROOT, start_new_session=True, **options) as process:
            try:
                code = process.wait(60 * part.minutes)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    result |= {"status": "passed" if code == 0 else "failed", "seconds": round(time.monotonic() - started)}
    if code != 0:
        result["note"] = f"no end in {part.minutes} minutes" if code is None else f"exit code {code}"
        result["end_of_log"] = log.read_text(errors="replace").splitlines()[-40:]
    if figures.exists():
        result["figures"] = json.loads(figures.read_text())
    if junit.exists():
        result["tests"] = {case.attrib["name"]: outcome(case) for case in ElementTree.parse(junit).iter("testcase")}
    return result


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        found["meshtune"] = subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with suppress(OSError, subprocess.CalledProcessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.check_output(query, text=True).split()[0]
    return found


def check(chosen: list[Part], cards: list[dict[str, Any]], folder: Path) -> bool:
    report: dict[str, Any] = {"status": "unfinished", "cards": cards, "versions": versions(), "parts": []}

    def write() -> None:
        (folder / "report.json").write_text(json.dumps(report, indent=1) + "\n")
        (folder / "report.md").write_text(markdown(report))

    write()
    for part in chosen:
        print(f"{part.name}: ", end="", flush=True)
        report["parts"].append(result := run(part, folder))
        print(f"{result['status']} ({result['note'] or str(result['seconds']) + ' s'})", flush=True)
        write()
    report["status"] = "failed" if any(part["status"] == "failed" for part in report["parts"]) else "passed"
    write()
    print(f"\n{markdown(report)}\nThe report is in {folder}: report.md and report.json, beside each part's log.")
    return report["status"] == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="default: runs/gpu-check")
    parser.add_argument("--kit", type=Path, help="what `make gpu-kit` has packed")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="the starts of parts' names")
    arguments = parser.parse_args()
    folder = arguments.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [str(ROOT), *([str(kit.unpack(arguments.kit, Path(scratch, "site")))] if arguments.kit else [])]
        sys.path[:0] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        # Other packages' pytest plugins are none of the check's business.
        os.environ.update(HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", MESHTUNE_CACHE=f"{scratch}/cache")
        cards = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_CARDS]).splitlines()[-1])
        chosen = [part for part in parts(cards, folder) if part.name.startswith(tuple(arguments.only))]
        if not chosen:
            parser.error(f"--only: choose from {', '.join(part.name for part in parts(cards, folder))}")
        return 0 if check(chosen, cards, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
