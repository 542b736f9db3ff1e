#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

same_as_one_device 2 --distributed.pp_size 2
