import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.loss import divergence, lazy_logits
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import results
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows, save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer
from tests.unit_tests.methods.helpers import (
    CP,
    LORA,
    PP,
    TP,
    assert_trl_agrees,
    distill_formula,
    distill_job,
    overrides,
    text_job,
    trl_arguments,
)

SETTINGS = [
    {},
    {"temperature": 2, "kd_ratio": 0.5},
    {"divergence": "reverse_kl"},
    {"divergence": "reverse_kl", "temperature": 0.7, "kd_ratio": 0.2},
    {"divergence": "jsd"},
    {"divergence": "jsd", "beta": 0.1},
    {"kd_ratio": 0},
]


def test_each_divergence_is_its_formula_over_several_chunks(tmp_path, monkeypatch):
    """TRL's JSD once mixed log-probabilities (trl#2202), and once swapped its weights (trl#3043)."""
    monkeypatch.setitem(lazy_logits.CHUNK_ROWS, "cpu", 30)
    monkeypatch.setitem(divergence._LOGITS_AT_A_TIME, "cpu", 600)
    job = distill_job(tmp_path)
    for settings in SETTINGS:
        expected = job.expected(method=distill_formula(job, **settings))
        reference.assert_same_training(job.trace(overrides(settings)), expected, str(settings))


def traces(cases):
    return [job.trace(keys) for job, keys in cases]


def test_vocabularies_families_and_paths_may_differ(tmp_path):
    jobs = [
        # The second rank has none of the teacher's tokens. The student has a soft cap, and the teacher a scale.
        distill_job(tmp_path / "padded", "gemma2", "granite", {"vocab_size": 300}, vocab_size=127),
        distill_job(tmp_path / "plain_teacher", "llama", "qwen3_next", num_hidden_layers=2),
        distill_job(tmp_path / "plain_student", "qwen3_next", "mixtral", output_router_logits=True),
    ]
    settings = {"divergence": "reverse_kl", "kd_ratio": 0.6}
    cases = [
        (job, f"{overrides(settings)} {layout}")
        for job, layouts in zip(jobs, ([TP], ["", PP], [TP]), strict=True)
        for layout in layouts
    ]
    for (job, keys), found in zip(cases, run_on_ranks(2, traces, cases)[0], strict=True):
        expected = job.expected(method=distill_formula(job, **settings))
        reference.assert_same_training(found, expected, f"{job.folder.name} {keys}")


class LargestOutput(TorchDispatchMode):
    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and output.shape[-1:] == (self.width,) and not function.is_view:
            self.rows = max(self.rows, output.numel() // self.width)
        return output


def test_no_models_full_logits_ever_exist_and_the_teacher_shares_prefixes(tmp_path, monkeypatch):
    monkeypatch.setitem(lazy_logits.CHUNK_ROWS, "cpu", 10)
    trainer, lengths = distill_job(tmp_path, vocab_size=127).trainer(), []
    embedding = trainer.engine._teacher._step._sharder.model.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _module, inputs, _output: lengths.append(inputs[0].numel()))
    with LargestOutput(127) as largest:
        result = trainer.compute_gradients(1)
    assert 0 < largest.rows <= 5 < result.num_label_tokens / 4
    assert sum(lengths) == result.num_computed_tokens < result.num_tokens - 8


def test_verify_passes_it_and_sees_a_wrong_temperature(tmp_path, monkeypatch):
    job = distill_job(tmp_path)
    on_the_head = "peft.dim=4 peft.target_modules=[lm_head,q_proj] method.kd_ratio=0.5"  # Its logits are not lazy.
    for case in ("method.divergence=jsd method.temperature=2", LORA, on_the_head, "precision=bf16"):
        assert verify(load_config(job.yaml, case.split()), steps=2)
    cut = [f"method.teacher={job.model}", "model.overrides.num_hidden_layers=1"]
    assert verify(load_config(job.yaml, cut), steps=2, layers=1)
    softened = divergence._softened
    monkeypatch.setattr(divergence, "_softened", lambda *given: [1.01 * logits for logits in softened(*given)])
    assert not verify(load_config(job.yaml, ["method.temperature=2"]), steps=1)


def test_it_validates_and_resumes_with_the_same_teacher_only(tmp_path):
    job, held = distill_job(tmp_path), random_rows(11, seed=1)
    keys = f"validation_dataset.path={write_rows(tmp_path / 'held.jsonl', held)} method.kd_ratio=0.5"
    keys += " step_scheduler.val_every_steps=1"
    for more in (f"output_dir={tmp_path}/straight", "step_scheduler.max_steps=1", ""):
        job.run(f"{keys} {more}")
    assert results(job) == results(job, tmp_path / "straight")
    loss, metrics = distill_formula(job, kd_ratio=0.5)(reference.load(job.output / "final"), held)
    expected = {f"val_{name}": value for name, value in metrics.items()} | {"val_loss": loss.item(), "step": 3}
    assert job.metrics("val_loss")[-1] == pytest.approx(expected, rel=1e-5)
    assert "divergence" in (job.output / "report.html").read_text()
    other = save_tiny_model("qwen2", tmp_path / "other")
    with pytest.raises(UserError, match=r"method\.teacher: .* another model"):
        job.run(f"{keys} step_scheduler.num_epochs=2 method.teacher={other}")


def test_plan_counts_the_teachers_weights(tmp_path):
    job = distill_job(tmp_path)
    configs = load_config(job.yaml), load_config(job.yaml, ["method=sft"])
    taught, alone = (Estimator(config, "cuda").estimate(config, 1, 1).memory for config in configs)
    assert taught.weights - alone.weights == 4 * reference.load(tmp_path / "teacher").num_parameters()
    assert taught.peak > alone.peak + taught.weights - alone.weights
    assert main(["plan", "-c", str(job.yaml), "--world-size", "2"]) == 0
    plain = load_config(job.yaml, [f"method.teacher={save_tiny_model('qwen3_next', tmp_path / 'plain')}", CP])
    with pytest.raises(UserError, match=r"method\.teacher: distributed\.cp_size"):
        Estimator(plain, "cpu").estimate(plain, 2, 1)


def test_what_does_not_fit_is_refused_with_an_example(tmp_path):
    job = distill_job(tmp_path, changes={"vocab_size": 400}, vocab_size=400)
    small = save_tiny_model("llama", tmp_path / "small", vocab_size=100)
    assert job.refusals([f"method.teacher={small}"])[0].startswith("method.teacher: its vocabulary of 100")
    reference.load_classifier(job.model).save_pretrained(tmp_path / "reward")
    assert "a classifier or a reward model" in job.refusals([f"method.teacher={tmp_path}/reward"])[0]
    plain_tokenizer().save_pretrained(job.model)
    chat_tokenizer().save_pretrained(tmp_path / "teacher")
    assert "it has id 383 for the token '<|im_end|>', and the model has no id" in job.refusals([""])[0]
    for keys, message in {
        "method.beta=0.1": "forward_kl has no beta",
        "method.kd_ratio=2": "method.kd_ratio",
        "method=distill": "method.teacher",
    }.items():
        with pytest.raises(UserError, match=message):
            load_config(job.yaml, [keys])


@pytest.mark.parametrize(
    ("beta", "keys"), [(0, ""), (0.1, "divergence=jsd method.beta=0.1"), (1, "divergence=reverse_kl")]
)
def test_trls_gkd_on_the_datas_replies_trains_the_same_model(tmp_path, beta, keys):
    gkd, datasets = pytest.importorskip("trl.experimental.gkd"), pytest.importorskip("datasets")
    rows = random_rows(8)
    job, teacher = text_job(tmp_path, rows), save_tiny_model("qwen2", tmp_path / "teacher", vocab_size=384)

    def padded(rows):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, -100)
            for key in ("input_ids", "labels")
        )
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}

    rows = [row | {"labels": [-100, *row["labels"][1:]]} for row in rows]
    arguments = gkd.GKDConfig(**trl_arguments(job), lmbda=0, beta=beta)
    theirs = gkd.GKDTrainer(str(job.model), str(teacher), arguments, padded, datasets.Dataset.from_list(rows))
    assert_trl_agrees(job, f"method.name=distill method.teacher={teacher} {'method.' * bool(keys)}{keys}", theirs)


AUTOMODEL = {
    "recipe": "KnowledgeDistillationRecipeForNextTokenPrediction",
    "teacher_model": {
        "_target_": "nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained",
        "pretrained_model_name_or_path": "large",
        "attn_implementation": "sdpa",
    },
    "kd_loss_fn": {"_target_": "nemo_automodel.components.loss.kd_loss.KDLoss", "temperature": 2, "fp32_upcast": True},
    "separate_meshes": True,
    "teacher_distributed": {"tp_size": 2},
    "model": {"pretrained_model_name_or_path": "small"},
    "dataset": {"path": "rows.jsonl"},
}


def test_automodels_files_translate(tmp_path, caplog):
    (path := tmp_path / "kd.yaml").write_text(json.dumps(AUTOMODEL))
    method = load_config(path).method
    assert (method.teacher, method.divergence, method.temperature, method.kd_ratio) == ("large", "forward_kl", 2, 0.5)
    assert "separate_meshes: the teacher shares the student's ranks" in caplog.text
    method = load_config(path, ["kd_ratio=0.9", "method.teacher=other", "method.divergence=jsd"]).method
    assert (method.teacher, method.divergence, method.kd_ratio) == ("other", "jsd", 0.9)
    for key in (
        "teacher_model.oddity",
        "kd_loss_fn.oddity",
        "kd_loss_fn._target_",
        "teacher_model.quantization_config",
    ):
        with pytest.raises(UserError, match=key):
            load_config(path, [f"{key}=1"])
