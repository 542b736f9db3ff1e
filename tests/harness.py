"""A small training job, run through meshtune on any layout and compared with the reference."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from meshtune import FinetuneRecipe, UserError, load_config
from meshtune.components.model.source import ModelSource
from meshtune.components.parallel import shards
from meshtune.recipes.trainer import Trainer
from tests import reference
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows, save_tiny_model, write_rows


@dataclass
class Job:
    folder: Path
    rows: list
    batch_size: int

    @classmethod
    def create(cls, folder, model="llama", rows=None, batch_size=8, **model_changes):
        """By default three steps, the last of them with a single row."""
        job = cls(folder, random_rows(17) if rows is None else rows, batch_size)
        save_tiny_model(model, job.model, **model_changes)
        job.write_config()
        return job

    def write_config(self, **scheduler):
        config = {
            "output_dir": str(self.output),
            "precision": "fp32",
            "model": {"pretrained_model_name_or_path": str(self.model)},
            "dataset": {"path": str(write_rows(self.folder / "rows.jsonl", self.rows)), "shuffle": False},
            "step_scheduler": {"global_batch_size": self.batch_size, **scheduler},
            "optimizer": reference.ADAM,
            "lr_scheduler": {"lr_decay_style": "constant"},
        }
        self.yaml.write_text(yaml.safe_dump(config))

    @property
    def yaml(self):
        return self.folder / "job.yaml"

    @property
    def model(self):
        return self.folder / "model"

    @property
    def output(self):
        return self.folder / "run"

    @property
    def batches(self):
        return [self.rows[start : start + self.batch_size] for start in range(0, len(self.rows), self.batch_size)]

    def expected(self, **options):
        return reference.train(reference.load(self.model), self.batches, **options)

    def trainer(self, overrides=""):
        config = load_config(self.yaml, overrides.split())
        trainer = Trainer(config, ModelSource.open(config.model))
        trainer.load_initial_weights()
        trainer.load_reference()
        return trainer

    def trace(self, overrides=""):
        return record(self.trainer(overrides))

    def traces(self, cases):
        return [self.trace(case) for case in cases]

    def check(self, world_size, cases, **options):
        """Every case, a string of overrides, trains as the reference does. Returns each rank's traces."""
        expected = self.expected(**options)
        by_rank = run_on_ranks(world_size, self.traces, cases)
        for case, found in zip(cases, by_rank[0], strict=True):
            reference.assert_same_training(found, expected, case)
        return by_rank

    def refusals(self, cases):
        """The message that each case is refused with."""
        messages = []
        for case in cases:
            with pytest.raises(UserError) as error:
                self.trainer(case)
            messages.append(str(error.value))
        return messages

    def run(self, overrides=""):
        """The whole recipe, files included."""
        recipe = FinetuneRecipe(load_config(self.yaml, overrides.split()))
        recipe.setup()
        recipe.run_train_validation_loop()

    def checkpoint_names(self):
        return sorted(path.name for path in (self.output / "checkpoints").iterdir())

    def final_weights(self, output=None):
        (file,) = (output or self.output).glob("final/*.safetensors")
        return load_file(file)

    def metrics(self, key="loss", output=None):
        lines = map(json.loads, ((output or self.output) / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if key in line]


def results(job, output=None):
    """What has to be the same, to the bit, however often a run was interrupted."""
    timeless = ("step", "epoch", "loss", "grad_norm", "lr", "num_tokens", "val_loss")
    lines = [{key: line[key] for key in timeless if key in line} for line in job.metrics("step", output)]
    return lines, {name: tensor.tolist() for name, tensor in job.final_weights(output).items()}


def record(trainer):
    sharder = trainer.engine.sharder
    names = sharder.trained_names
    trace = reference.Trace(initial={name: sharder.whole(name).cpu() for name in names})
    trace.held = dict.fromkeys(sharder.everything, 0)
    trace.held |= {name: shards.local(tensor).numel() / tensor.numel() for name, tensor in sharder.tensors.items()}
    for step in range(1, trainer.total_steps + 1):
        result = trainer.compute_gradients(step)
        trace.losses.append(result.loss)
        trace.norms.append(result.grad_norm)
        metrics = dict(result.metrics)
        trace.routing.append(
            {name: metrics.pop(name) for name in ("balance_loss", "max_expert_load") if name in metrics}
        )
        trace.metrics.append(metrics)
        trace.rollouts.append(trainer.rollouts and trainer.rollouts.lines)
        trace.gradients.append({name: sharder.whole(name, gradient=True).cpu() for name in names})
        trainer.apply_gradients(step, result)
    trace.final = {name: sharder.whole(name).cpu() for name in names}
    return trace


def held_share(trace, part=""):
    """The share of the weights with `part` in their names that the trace's rank held."""
    sizes = {name: tensor.numel() for name, tensor in trace.initial.items() if part in name}
    return sum(trace.held[name] * size for name, size in sizes.items()) / sum(sizes.values())
