#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

same_as_one_device 2 --distributed.tp_size 2 --distributed.use_hf_tp_plan true
