"""Telling a model setting that cannot work from a bug. transformers checks few of them, and fails when it uses one."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from meshtune.components.config.schema import ModelConfig
from meshtune.components.errors import RunError, UserError, first_line

_MODEL_CODE = ("transformers", "meshtune.components.model.")
_OTHER_CAUSES = re.compile(r"gloo|nccl|cuda|by peer|broken pipe|timed out", re.IGNORECASE)


@contextmanager
def blaming_model_settings(model: ModelConfig) -> Iterator[None]:
    """Only where the user has written some, and the failure is in the model's code."""
    written = {
        "model.config": model.config if isinstance(model.config, dict) else {},
        "model.overrides": model.overrides,
    }
    try:
        yield
    except (RunError, OSError):
        raise
    except Exception as error:
        keys = " and ".join(key for key, settings in written.items() if settings)
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not keys or _OTHER_CAUSES.search(str(error)) or not any(name.startswith(_MODEL_CODE) for name in modules):
            raise
        raise UserError(
            f"{keys}: the model fails with these settings ({type(error).__name__}: {first_line(error):.300}). "
            f"Check the values of {', '.join(name for settings in written.values() for name in settings)}."
        ) from None
