"""Jobs on tiny image-text models, and their reference: the stock processor and model, on each chat alone."""

import torch
from transformers import AutoModelForImageTextToText

from tests import reference
from tests.harness import Job
from tests.tiny_vision import image_rows, save_tiny_vlm, stock_inputs, stock_processor

ENCODERS = ("vision_model.", "vision_tower.", "visual.")
TRAINED = "model.freeze=[]"


class ImageJob(Job):
    @classmethod
    def create(cls, folder, family, rows=None, batch_size=6, **changes):
        """By default two steps of unequal size."""
        job = cls(folder, image_rows(folder / "images", 10) if rows is None else rows, batch_size)
        save_tiny_vlm(family, job.model, **changes)
        job.write_config(local_batch_size=3)
        return job

    def stock_model(self, folder=None):
        return AutoModelForImageTextToText.from_pretrained(folder or self.model, attn_implementation="eager")

    def inputs(self, row):
        return stock_inputs(stock_processor(self.model), row)

    def expected(self, trains_tower=False):
        model, batches = self.stock_model().train(), [list(map(self.inputs, rows)) for rows in self.batches]
        mean_loss(model, batches[0])[0].backward()
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.grad is not None and (trains_tower or not is_of_encoder(name)))
        model.zero_grad()
        return reference.train(model, batches, method=mean_loss)


def is_of_encoder(name):
    return any(part in name for part in ENCODERS)


def log_probs(model, inputs):
    labels = inputs["labels"][0, 1:]
    logits = model(**{key: value for key, value in inputs.items() if key != "labels"}, use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]


def mean_loss(model, batch):
    return -torch.cat([log_probs(model, inputs) for inputs in batch]).mean(), {}
