"""Leaving a program that calls meshtune as it was. docs/python.md lists what cannot be undone."""

import csv
import logging
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from huggingface_hub.utils.tqdm import progress_bar_states
from transformers import logging as transformers_logging

from meshtune.components.config.importing import importing_from_working_directory
from meshtune.components.launch import process


class HostProcess:
    """For one run, whose work may be spread over several calls."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}
        self._owns_group = False

    @contextmanager
    def borrowed(self, goes_on: bool = False) -> Iterator[None]:
        """With `goes_on`, another call follows unless this one fails, and it needs the run's process group."""
        had_group = dist.is_initialized()
        try:
            with _settings_restored(), self._own_environment(), importing_from_working_directory():
                process.log_to_console()
                yield
        except BaseException:
            goes_on = False
            raise
        finally:
            # Several ranks keep theirs: its teardown waits for peers that may have failed, and the next run takes it.
            self._owns_group |= not had_group and process.world_size() == 1
            if self._owns_group and not goes_on and dist.is_initialized():
                dist.destroy_process_group()

    @contextmanager
    def _own_environment(self) -> Iterator[None]:
        """A variable that one call sets may first be read in the next, as oneDNN's are."""
        found = dict(os.environ)
        os.environ.update(self._variables | found)
        try:
            yield
        finally:
            self._variables = {name: os.environ.pop(name) for name in os.environ.keys() - found.keys()}
            os.environ.update(found)


@contextmanager
def _settings_restored() -> Iterator[None]:
    logger = logging.getLogger("meshtune")
    # The engine forks the generator of its own GPU. Asking for the others' would open a context on each.
    with ExitStack() as undo, torch.random.fork_rng(devices=[]):
        undo.enter_context(process.quiet_torchao())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(csv.field_size_limit, csv.field_size_limit())
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "handlers", list(logger.handlers))
        undo.callback(_restore_progress_bars, transformers_logging.is_progress_bar_enabled(), {**progress_bar_states})
        yield


def _restore_progress_bars(were_enabled: bool, hub_states: dict[str, bool]) -> None:
    if were_enabled:
        transformers_logging.enable_progress_bar()
    # transformers' switch also overwrites the hub client's.
    progress_bar_states.clear()
    progress_bar_states.update(hub_states)
