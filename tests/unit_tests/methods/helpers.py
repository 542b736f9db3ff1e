from functools import partial

import pytest
from safetensors.torch import load_file

from tests import reference
from tests.harness import Job
from tests.tiny_models import random_pairs, rated_rows, save_tiny_model
from tests.tokenizers import plain_tokenizer

TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
MEGATRON, INTERLEAVED = "distributed.strategy=megatron_fsdp", "distributed.pipeline.pp_schedule=interleaved1f1b"
SP, AC = "distributed.sequence_parallel=true", "distributed.activation_checkpointing=true"
LORA = "peft.dim=4 peft.alpha=8 peft.modules_to_save=[input_layernorm]"
_WORDS = "Please order a large coffee and a small tea Thank you very much that is all for now".split()  # noqa: SIM905
TEXT_PAIRS = [
    {"prompt": " ".join(_WORDS[n : 2 * n + 2]), "chosen": " " + " ".join(_WORDS[n::3]), "rejected": f" no {n}"}
    for n in range(8)
]


def overrides(settings):
    return " ".join(f"method.{key}={value}" for key, value in settings.items())


def with_method(job, **method):
    job.yaml.write_text(f"{job.yaml.read_text()}method: {method}\n")
    return job


def kto_job(folder, model="llama", **changes):
    """Three steps, of five rows, five and one."""
    return with_method(Job.create(folder, model, rated_rows(11), batch_size=5, **changes), name="kto")


def kto_formula(frozen, **settings):
    return partial(reference.kto_loss, frozen=reference.load(frozen), **settings)


def reward_job(folder, model="llama", **changes):
    """Some pairs have a margin, and one ends with the padding token."""
    pairs = [pair | {"margin": n / 4} if n % 2 else pair for n, pair in enumerate(random_pairs(7))]
    pairs[0]["chosen"]["input_ids"][-1] = 70
    return with_method(Job.create(folder, model, pairs, batch_size=5, **changes), name="reward")


def expected_reward_training(job, found):
    model = reference.load_classifier(job.model, found.initial["score.weight"])
    return reference.train(model, job.batches, method=reference.reward_loss)


def distill_job(folder, model="llama", teacher="gemma2", changes=(), **teacher_changes):
    """By default the teacher is deeper, of another width and family, and has padding rows."""
    keys = {"vocab_size": 136, "hidden_size": 48, "num_hidden_layers": 3} | teacher_changes
    path = save_tiny_model(teacher, folder / "teacher", **keys)
    return with_method(Job.create(folder, model, batch_size=8, **dict(changes)), name="distill", teacher=str(path))


def distill_formula(job, **settings):
    return partial(reference.distill_loss, teacher=reference.load(job.folder / "teacher"), **settings)


def text_job(folder, rows):
    """For TRL, which is given the same text. Two epochs of two steps."""
    job = Job.create(folder, rows=rows, batch_size=4, vocab_size=384)
    plain_tokenizer(adds_bos=True).save_pretrained(job.model)
    return job


def trl_arguments(job, micro_batch=2):
    """TRL gets micro-batches that are equally full, as its mean needs."""
    return {
        "output_dir": str(job.folder / "trl"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.batch_size // micro_batch,
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
        "learning_rate": reference.ADAM["lr"],
        "adam_epsilon": reference.ADAM["eps"],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
    }


def assert_trl_agrees(job, keys, theirs, names=()):
    job.run(f"{keys} step_scheduler.num_epochs=2 optimizer.weight_decay=0")
    theirs.train()
    logged, names = [line for line in theirs.state.log_history if "loss" in line], ("loss", "grad_norm", *names)
    for found, expected in zip(job.metrics(), logged, strict=True):
        found, expected = ({name: line[name] for name in names} for line in (found, expected))
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-5), (found, expected)
    traces = [reference.Trace(initial=load_file(job.model / "model.safetensors")) for _ in range(2)]
    traces[0].final, traces[1].final = job.final_weights(), dict(theirs.model.named_parameters())
    assert reference.update_error(*traces) <= reference.UPDATE_TOLERANCE
