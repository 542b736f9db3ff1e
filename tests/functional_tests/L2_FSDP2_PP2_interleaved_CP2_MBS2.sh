#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

same_as_one_device 4 --distributed.pp_size 2 --distributed.pipeline.pp_schedule interleaved1f1b \
    --distributed.cp_size 2 --step_scheduler.local_batch_size 2
