import re

import pytest
import torch

from meshtune import load_config
from meshtune.cli import main
from meshtune.components.errors import RunError
from meshtune.components.launch.out_of_memory import explaining_out_of_memory, ways_to_save_memory
from meshtune.recipes.train import FinetuneRecipe


def raising(error):
    raise error


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")),
    ],
)
def test_running_out_of_memory_names_the_settings_to_change(job, monkeypatch, capsys, fail):
    monkeypatch.setattr(FinetuneRecipe, "setup", lambda _: fail())
    with pytest.raises(SystemExit, match="1"):
        main(["train", "--config", str(job.yaml), "step_scheduler.local_batch_size=8"])
    message = capsys.readouterr().err
    assert message.startswith("error: Out of memory")
    assert "local_batch_size=4" in message and "activation_checkpointing=true" in message


def test_other_errors_are_not_blamed_on_memory(job, monkeypatch):
    monkeypatch.setattr(FinetuneRecipe, "setup", lambda _: raising(RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        main(["train", "--config", str(job.yaml)])


def test_the_advice_can_be_pasted_and_leaves_out_what_is_done_already(job):
    advice = re.findall(r"[\w.]+=\w+", ways_to_save_memory(load_config(job.yaml, ["distributed=ddp"])))
    assert len(advice) == 4
    then = re.findall(r"[\w.]+=\w+", ways_to_save_memory(load_config(job.yaml, advice)))
    assert then == ["step_scheduler.token_budget=256"]


@pytest.mark.parametrize(("settings", "is_named"), [("", False), ("max_split_size_mb:64", True)])
def test_torchs_figures_are_kept_and_a_fragmenting_allocator_is_named(job, monkeypatch, settings, is_named):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    facts = f"CUDA out of memory. {'Process 1 has 1 GiB memory in use. ' * 10}9 GiB is reserved but unallocated."
    with pytest.raises(RunError) as error, explaining_out_of_memory(load_config(job.yaml)):
        raise torch.OutOfMemoryError(f"{facts} If reserved but unallocated memory is large try setting something.")
    assert f"{facts}\n" in str(error.value)
    assert ("expandable_segments:True" in str(error.value)) == is_named
