"""`make gpu-kit`: the wheels that `make gpu-check` needs on a Linux machine with only torch, transformers and peft."""

import argparse
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"
MOST_BYTES = 40 * 10**6
PURE = ("hydra-core", "omegaconf", "pydantic", "annotated-types", "typing-inspection", "typing-extensions")
PURE += ("rich", "markdown-it-py", "mdurl", "pygments", "megatron-fsdp", "einops", "torchao")
PURE += ("httpx2", "httpcore2", "truststore", "anyio", "h11", "idna")
PURE += ("pytest", "pytest-timeout", "pytest-xdist", "execnet", "iniconfig", "pluggy")
WITHOUT_A_WHEEL = "antlr4-python3-runtime"
USUAL_PYTHON = "3.12"  # That of most GPU images. Since they have pyarrow, any kit then works on them.
# Whole, pyarrow alone would be too large. The check needs none of these parts.
UNUSED = re.compile(
    r"pyarrow/(include/|src/|tests/|.*(flight|s3|gcs|azure).*\.so|.*python\.so([.\d]+\.0)?$)"
    r"|pygments/lexers/(?!__init__|_mapping|python|diff|special)|torchao/.*\.so$|(torchao/(csrc|_models)|test)/"
)


def pack(folder: Path, python: str, machine: str) -> None:
    def pip(*words: str) -> None:
        subprocess.run([sys.executable, "-m", "pip", *words, "-q", "--no-deps", "-c", str(CONSTRAINTS)], check=True)

    def download(version: str, *packages: str) -> None:
        platforms = [f"--platform={name}_{machine}" for name in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
        pip("download", "--only-binary=:all:", f"--python-version={version}", *platforms, "-d", scratch, *packages)

    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "-w", scratch, WITHOUT_A_WHEEL)
        download(python, *PURE, "pyarrow")
        for version in {python, USUAL_PYTHON}:
            download(version, "pydantic-core")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("*.whl"):
            earlier.unlink()
        for wheel in Path(scratch).iterdir():
            _without_unused_parts(wheel, folder / wheel.name)


def _without_unused_parts(wheel: Path, copy: Path) -> None:
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(copy, "w") as part:
        for entry in whole.infolist():
            if not UNUSED.match(entry.filename):
                part.writestr(entry, whole.read(entry))


def unpack(folder: Path, site: Path) -> Path:
    """Into a folder for PYTHONPATH, which needs no pip and changes nothing in the environment."""
    from packaging import tags, utils  # transformers brings it.

    supported = set(tags.sys_tags())
    has_arrow = importlib.util.find_spec("pyarrow") is not None
    for wheel in folder.glob("*.whl"):
        name, _, _, own_tags = utils.parse_wheel_filename(wheel.name)
        if own_tags & supported and not (name == "pyarrow" and has_arrow):
            shutil.unpack_archive(wheel, site, "zip")
    if not (site / "pydantic_core").is_dir() or not (has_arrow or (site / "pyarrow").is_dir()):
        options = f"KIT_PYTHON={sys.version_info.major}.{sys.version_info.minor} KIT_MACHINE={platform.machine()}"
        raise SystemExit(f"{folder} was not packed for this Python. Pack it with: make gpu-kit {options}")
    return site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default=f"{sys.version_info.major}.{sys.version_info.minor}")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    arguments = parser.parse_args()
    pack(arguments.folder, arguments.python, arguments.machine)
    size = sum(wheel.stat().st_size for wheel in arguments.folder.glob("*.whl"))
    print(f"{arguments.folder} holds {size / 1e6:.1f} MB of wheels for Python {arguments.python}.")
    if size > MOST_BYTES:
        raise SystemExit(f"That is over the kit's limit of {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
