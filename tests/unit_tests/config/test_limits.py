"""A config beyond a limit is refused at once. The cases run in one process, whose memory and time are capped."""

import json
import subprocess
import sys
from pathlib import Path

from meshtune import load_config
from meshtune.components.config import limits

MINIMAL = "model: {pretrained_model_name_or_path: some/model}\ndataset: {path: train.csv}\n"
AUTOMODEL = "recipe: TrainFinetuneRecipeForNextTokenPrediction\n"
SCRIPT = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
from meshtune.cli import main
for words in json.load(sys.stdin):
    start, code = time.process_time(), 0
    with contextlib.redirect_stderr(io.StringIO()) as message, contextlib.redirect_stdout(io.StringIO()):
        try:
            main(["config", "--config", *words])
        except SystemExit as exit:
            code = exit.code
    print(json.dumps([code, message.getvalue(), time.process_time() - start]))
"""


def levels(line, first="l0: &l0 some text"):
    """Nine levels, each of which repeats the one before nine times."""
    return [first, *(f"l{level}: &l{level} {line(f'l{level - 1}')}" for level in range(1, 10))]


ALIASES = levels(lambda last: f"[{', '.join([f'*{last}'] * 9)}]")
TEXTS = levels(lambda last: f"'{f'${{{last}}}' * 9}'")
GROWING = {
    "aliases": (ALIASES, "50,000 values"),
    "merge keys": (levels(lambda last: f"{{<<: [{', '.join([f'*{last}'] * 9)}]}}", "l0: &l0 {a: 1}"), "50,000 values"),
    "a long text's aliases": ([f"a: &a {'x' * 10_000}", f"b: [{'*a,' * 999}]"], "2,000,000 characters"),
    "an alias in itself": (["a: &a [1, *a]"], "*a holds itself"),
    "nested lists": ([f"a: {'[' * 150}{']' * 150}"], "32 levels"),
    "nested aliases": (["a0: &a0 1", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(150))], "32 levels"),
    "references": (TEXTS, "2,000 references"),
    "a long text's references": ([f"a: {'x' * 10_000}", f"b: {'${a}' * 300}"], "2,000,000 characters"),
    "a chain": ([*(f"a{n}: ${{a{n + 1}}}" for n in range(150)), "a150: 1"], "more than 16"),
    "a reference to itself": (["a: ${b}", "b: ${a}"], "Recursive"),
    "a reference to its section": (["a: {b: '${a}'}"], "parent"),
    "nested references": ([f"a: {'${' * 500}b{'}' * 500}"], "nested too deeply"),
}
ONLY_IN_THE_FILE = {
    "references to lists": (levels(lambda last: json.dumps([f"${{{last}}}"] * 9))[::-1], "2,000 references"),
    "resolvers": (levels(lambda last: f"'{f'${{oc.select:{last}}}' * 9}'")[::-1], "2,000 references"),
    "many values": ([f"a: [{'1,' * 60_000}]"], "50,000 values"),
    "a long file": (["# comment"] * 300_000, "2,000,000 characters"),
}


def cases(folder):
    def file(text):
        path = folder / f"f{len(list(folder.iterdir()))}.yaml"
        path.write_text(text)
        return path

    for name, (lines, message) in (GROWING | ONLY_IN_THE_FILE).items():
        yield name, [file(MINIMAL + "\n".join(lines))], message
    for name in ("aliases", "a long text's references", "nested lists"):
        lines, message = GROWING[name]
        included = file("\n".join(lines))
        yield f"{name}, included", [file(f"{MINIMAL}defaults: [{included.stem}]")], message
        yield f"{name}, Automodel's", [file(MINIMAL + AUTOMODEL + "seed: 1\nseed: 2\n" + "\n".join(lines))], message

    plain = file(MINIMAL)
    yield "aliases, overridden", [plain, f"a={{{', '.join(ALIASES)}}}"], "50,000 values"
    yield "references, overridden", [plain, *(line.replace(": &", "=&", 1) for line in TEXTS)], "2,000 references"
    yield "a deep key", [plain, f"{'a.' * 5000}a=1"], "32 levels"
    yield (
        "references, merged",
        [file(f"defaults: [{file(chr(10).join(TEXTS)).stem}]\nl9: {{a: 1}}")],
        "2,000 references",
    )
    (folder / "itself.yaml").write_text(f"{MINIMAL}defaults: [itself]")
    yield "a file in itself", [folder / "itself.yaml"], "100 included files"
    included = plain
    for _ in range(9):
        included = file(f"defaults: [{', '.join(f'{included.stem}@p{index}' for index in range(9))}]")
    yield "files in files", [included], "100 included files"


def test_each_limit_refuses_within_five_seconds_and_half_a_gibibyte(tmp_path):
    names, commands, expected = zip(*cases(tmp_path), strict=True)
    options = {"input": json.dumps(commands, default=str), "capture_output": True, "text": True, "timeout": 200}
    result = subprocess.run([sys.executable, "-c", SCRIPT], **options)
    assert result.returncode == 0, result.stderr[-2000:]
    for name, words, line in zip(names, expected, result.stdout.splitlines(), strict=True):
        code, message, seconds = json.loads(line)
        assert code == 2 and words in message and len(message) < 600 and seconds < 5, (name, message, seconds)


def test_a_large_real_config_is_within_the_limits(tmp_path):
    parts = "".join(f"- {{<<: *common, path: '${{output_dir}}/{index}.csv'}}\n" for index in range(40))
    first = f"- &common {{path: a.csv, chat_template: '{'{{ x }} ' * 2000}'}}\n"
    (tmp_path / "job.yaml").write_text(f"{MINIMAL.splitlines()[0]}\ndataset:\n{first}{parts}")
    config = load_config(tmp_path / "job.yaml")
    assert (config.datasets[40].path, len(config.datasets[40].chat_template)) == ("runs/job/39.csv", 16_000)


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[3] / "docs/training.md").read_text()
    for limit in (*limits.MOST.values(), limits.DEEPEST, limits.LONGEST_CHAIN):
        assert f"| {limit:,} |" in manual
