"""The GPU check's report as Markdown."""

from collections import Counter
from typing import Any

# NVIDIA's "Performance Summary" for NeMo Automodel: Llama 3 8B with LoRA at 4,096 tokens, on one H100.
AUTOMODEL = "For the 8B model with LoRA on an H100, NeMo Automodel has published 402 TFLOP/s and 12,473 tokens/s."


def markdown(report: dict[str, Any]) -> str:
    cards = Counter(f"{card['name']} ({card['gib']:.0f} GiB, CUDA {card['cuda']})" for card in report["cards"])
    machine = ", ".join(f"{count} x {card}" for card, count in cards.items())
    lines = [
        f"# GPU check: {report['status']}",
        "",
        f"On {machine}." if cards else "On the CPU, at toy sizes. This says nothing of a GPU.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in report['versions'].items())}.",
        "",
        *_table(["Part", "Result", "Seconds", "Note"], [_summary(part) for part in report["parts"]]),
    ]
    if figures := [case for part in report["parts"] for case in part.get("figures", ())]:
        headings = ["Workload", "Shared prefix", "Trainer", "Tokens/s", "Against plain", "TFLOP/s", "Peak GiB"]
        figures.sort(key=lambda case: (case["workload"], case["shared_prefix"]))
        lines += _table(headings, [_speed(case, figures) for case in figures])
        lines += [f"TFLOP/s counts only the tokens that are computed. {AUTOMODEL if cards else ''}".strip(), ""]
    for part in report["parts"]:
        if part["status"] == "failed":
            failed = [f"- `{name}`" for name, outcome in part.get("tests", {}).items() if outcome == "failed"]
            log = [f"    {line}" for line in part["end_of_log"]]
            lines += [f"## {part['name']} failed", "", *failed, "", "The end of its log:", "", *log, ""]
    return "\n".join(lines)


def _summary(part: dict[str, Any]) -> list[str]:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(part.get("tests", {}).values()).items())
    return [part["name"], part["status"], str(part["seconds"]), counts or part["note"] or ""]


def _speed(case: dict[str, Any], figures: list[dict[str, Any]]) -> list[str]:
    same = {"workload": case["workload"], "shared_prefix": case["shared_prefix"], "trainer": "plain"}
    plain = next((other for other in figures if same.items() <= other.items()), None)
    return [
        case["workload"],
        "yes" if case["shared_prefix"] else "no",
        case["trainer"],
        f"{case['tokens_per_second']:,.0f}",
        f"{case['tokens_per_second'] / plain['tokens_per_second']:.2f}x" if plain else "",
        f"{case['tflops']:.3g}",
        f"{case['peak_gib']:.1f}",
    ]


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)), ""]
