# shellcheck shell=bash
# Sourced by the L2 scripts. Each can be run by hand: PYTHON=.venv/bin/python bash tests/functional_tests/L2_....sh
set -euo pipefail

PYTHON=${PYTHON:-python}
export L2_SCRATCH=${L2_SCRATCH:-$(mktemp -d)}
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ROOT=$HERE/../..
RUN=$L2_SCRATCH/$(basename "$0" .sh)
FINETUNE=("$ROOT/examples/llm_finetune/finetune.py" --config "$HERE/tiny.yaml")
export PYTHONPATH=$ROOT

# torchrun_finetune RANKS [OVERRIDES...]: on GPUs where there are enough of them, otherwise on the CPU.
torchrun_finetune() {
    local ranks=$1 gpus launcher=(-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node)
    shift
    gpus=$(nvidia-smi --list-gpus 2>/dev/null | wc -l) || true
    if ((gpus)); then gpus=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())'); fi # Those it may use.
    if ((gpus < ranks)); then
        if [[ -v L2_ONLY_ON_GPUS ]]; then exit 77; fi # Skipped.
        local -x CUDA_VISIBLE_DEVICES=
        if [[ -v L2_FORK_RANKS ]]; then launcher=(-m tests.functional_tests.forked_ranks); fi
    fi
    "$PYTHON" "${launcher[@]}" "$ranks" "${FINETUNE[@]}" --output_dir "$RUN" "$@"
}

make_one_device_run() {
    if [[ ! -d $L2_SCRATCH/one_device/final ]]; then
        "$PYTHON" -m tests.functional_tests.make_inputs "$L2_SCRATCH"
        "$PYTHON" "${FINETUNE[@]}" --output_dir "$L2_SCRATCH/one_device" --overwrite
    fi
}

compare_with_one_device() {
    "$PYTHON" "$HERE/compare_runs.py" "$L2_SCRATCH/model" "$L2_SCRATCH/one_device" "$RUN" "${L2_PRECISION:-fp32}"
}

# same_as_one_device RANKS [OVERRIDES...]
same_as_one_device() {
    make_one_device_run
    torchrun_finetune "$@" --overwrite
    compare_with_one_device
}
