#!/usr/bin/env bash
# shellcheck source=tests/functional_tests/common.sh
source "$(dirname "$0")/common.sh"

export L2_EXPERTS=1 L2_SCRATCH=$L2_SCRATCH/experts
same_as_one_device 2 --distributed.ep_size 2
