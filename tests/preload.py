"""Imported once by the server that test ranks are forked from. It must not start threads or run tensor code."""

import importlib

import meshtune.recipes.train  # noqa: F401
from tests.tiny_models import MODELS

for model_type, _ in MODELS.values():
    importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
