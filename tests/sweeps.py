"""Dividing a sweep between `make test` and `make test-all`. What the first keeps has to cover every axis of it."""

import pytest


def exhaustive(*cases):
    """Cases for `parametrize` that only `make test-all` runs. A tuple is one case of several arguments."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.exhaustive) for case in cases
    ]
