"""Imported once by the server that test ranks are forked from. It must not start threads or run tensor code."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.tiny_models import MODELS

for name in ("meshtune.recipes.train", "meshtune.recipes.verify", "tests.harness", "pandas", "peft"):
    importlib.import_module(name)
for model_type, _ in MODELS.values():
    importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns.

# Spares every rank's garbage collections a walk over all of that.
gc.freeze()
