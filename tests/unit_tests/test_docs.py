"""The manual's links, commands, YAML examples and make targets are real. test_guides.py runs some of its examples."""

import re
from pathlib import Path

import pytest
import yaml

import meshtune
from meshtune import UserError, load_config
from meshtune.arguments import command_parser
from meshtune.recipes import sweep
from tests.manual import PAGES, ROOT, blocks, commands, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
# What an example that shows only some keys is completed with.
MODEL, DATASET = {"pretrained_model_name_or_path": "model"}, {"path": "rows.jsonl"}
# Files that the pages leave to the reader.
OTHER_FILES = {
    "x.yaml": {"model": MODEL, "dataset": DATASET},
    "lora.yml": {"base_model": "model", "datasets": [{"path": "rows.jsonl", "type": "alpaca"}], "learning_rate": 1e-4},
}


def anchors(page):
    """As GitHub makes them of the headings."""
    names = [
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    ]
    return {f"{name}-{count}" if (count := names[:index].count(name)) else name for index, name in enumerate(names)}


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def named_files(page):
    return {name[1]: text for _, text in blocks(page, "yaml") if (name := re.match(r"# (\S+\.ya?ml)", text))}


def check_command(words):
    arguments, overrides = command_parser().parse_known_args(words)
    if "config" not in arguments:
        command_parser().parse_args(words)
    elif arguments.multirun:
        assert all(run.config for run in sweep.runs_of(overrides, lambda one: load_config(arguments.config, one)))
    else:
        load_config(arguments.config, overrides)


@each_page
def test_links_and_anchors_resolve(page):
    broken = [(file, name) for file, name in links(page) if not file.exists() or (name and name not in anchors(file))]
    assert broken == []


def test_the_readme_links_every_page():
    assert set(PAGES) - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


@each_page
def test_commands_parse_and_their_configs_load(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    files = {name: yaml.safe_dump(keys) for name, keys in OTHER_FILES.items()}
    for owner in (*reversed(PAGES), page):  # A page's own file wins, and then the README's.
        files |= named_files(owner)
    for name, text in files.items():
        Path(name).write_text(text)
    for _, text in blocks(page, "bash", "console"):
        for program, *words in commands(text):
            if program == "meshtune":
                check_command(words)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("tune -c smollm2_cpu", SystemExit),
        ("export runs/a --fold", SystemExit),
        ("train -c smollm2_cpu dataset.path=a.csv --ranks 2", UserError),
        ("train -c smollm2_cpu dataset.path=a.csv optimizer.rate=1", UserError),
    ],
)
def test_a_wrong_command_would_be_noticed(words, error):
    with pytest.raises(error):
        check_command(words.split())


@each_page
def test_yaml_examples_are_valid_configs(page, tmp_path):
    for _, text in blocks(page, "yaml"):
        keys = yaml.safe_load(text)
        if not re.match(r"# \S+\.ya?ml", text) and "defaults" not in keys:
            model = keys.get("model", {})
            text = yaml.safe_dump(
                {"dataset": DATASET} | keys | {"model": model if "config" in model else MODEL | model}
            )
        (tmp_path / "example.yaml").write_text(text)
        load_config(tmp_path / "example.yaml")


@each_page
def test_make_targets_exist(page):
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    named = re.findall(r"`make\s+([\w-]+)", prose(page))
    named += [words[1] for _, text in blocks(page, "bash") for words in commands(text) if words[0] == "make"]
    assert set(named) <= set(targets)


def test_the_python_page_has_a_section_for_each_public_name():
    sections = re.findall(r"(?m)^## `meshtune\.(\w+)`", prose(ROOT / "docs/python.md"))
    assert sorted(sections) == sorted(meshtune.__all__)
