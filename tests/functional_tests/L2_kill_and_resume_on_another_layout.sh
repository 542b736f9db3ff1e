#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

make_one_device_run
rm -rf "$RUN"
"$PYTHON" "${FINETUNE[@]}" --output_dir "$RUN" --step_scheduler.ckpt_every_steps 1 --checkpoint.keep_last null &
until [[ -d $RUN/checkpoints/step_1 ]]; do
    kill -0 $!
    sleep 0.005
done
kill -KILL $!
wait $! || true
[[ ! -d $RUN/checkpoints/step_6 ]]

torchrun_finetune 2 --distributed.strategy megatron_fsdp --distributed.tp_size 2
compare_with_one_device
