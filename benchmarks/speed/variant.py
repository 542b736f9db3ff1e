"""What some config keys do to meshtune's speed, beside its defaults.

python benchmarks/speed/variant.py DATA_FOLDER --workload gsm8k compile.enabled=true
"""

import tempfile
from pathlib import Path
from statistics import median

from turns import WARM_UP_STEPS, meshtune_steps, worker
from workloads import WORKLOADS, argument_parser, workload_config


def main() -> None:
    arguments, overrides = argument_parser(__doc__).parse_known_args()
    for name in arguments.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            configs = [
                workload_config(name, arguments.data, arguments.model, Path(folder), keys) for keys in ([], overrides)
            ]
        with worker(meshtune_steps, configs[0]) as default, worker(meshtune_steps, configs[1]) as variant:
            _, *steps = [(default(), variant()) for _ in range(1 + WARM_UP_STEPS + arguments.steps)]
        speeds = [[step["num_tokens"] / step["seconds"] for step in pair] for pair in steps[WARM_UP_STEPS:]]
        ratios = [changed / usual for usual, changed in speeds]
        print(
            f"{name}: {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) times the default's tokens per second"
        )
        for label, first, last in zip(("default", "variant"), steps[0], steps[-1], strict=True):
            print(f"  {label}: step 1 {first['seconds']:.0f} s, last loss {last['loss']:.6f}, {last['memory']:.2f} GiB")


if __name__ == "__main__":
    main()
