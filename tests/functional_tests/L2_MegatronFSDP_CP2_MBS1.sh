#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

same_as_one_device 2 --distributed.strategy megatron_fsdp --distributed.cp_size 2 --step_scheduler.local_batch_size 1
