"""Runs that start from one another, and the commands that take any of a run's models."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from meshtune.cli import main
from tests import reference
from tests.harness import Job
from tests.tiny_models import save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer

ROWS = [
    {"text": text, "good": good, "bad": "Thank you very much"}
    for text, good in {"Hello!": "one", "My card has not yet arrived": "two", "Please order": "a large coffee"}.items()
]
SYSTEM = 'Say"""```\\{{x}}'
ASKED = f"dataset.system={SYSTEM} dataset.prompt=Q:{{text}} optimizer.lr=1e-2 step_scheduler.max_steps=2"
SFT, PAIRS = f"{ASKED} dataset.completion={{good}}", f"{ASKED} dataset.chosen={{good}} dataset.rejected={{bad}}"
TOKENS = torch.arange(3, 19)[None]


def text_job(folder, tokenizer=None):
    tokenizer = tokenizer or chat_tokenizer()
    job = Job.create(folder, rows=ROWS, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    return job


@pytest.fixture
def command(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        if not code:
            assert main(list(map(str, words))) == 0
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match=str(code)):
            main(list(map(str, words)))
        return capsys.readouterr().err

    return run


def stock(job, adapter):
    return peft.PeftModel.from_pretrained(reference.load(job.model), adapter)


def chat(*replies):
    turns = [("system", SYSTEM.replace("{{x}}", "{x}")), ("user", "Q:Hello!"), *(("assistant", it) for it in replies)]
    return [{"role": role, "content": text} for role, text in turns]


def greedy(model, count):
    tokenizer = chat_tokenizer()
    ids = tokenizer.apply_chat_template(chat(), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|eos|>"])
    reply = model.generate(input_ids=ids, max_new_tokens=count, eos_token_id=[2, *stops])[0, ids.shape[1] :]
    return tokenizer.decode(reply, skip_special_tokens=True).strip()


def test_sft_dpo_and_grpo_train_one_adapter_on(tmp_path):
    job = text_job(tmp_path)
    (tmp_path / "own.py").write_text("def length(completions, **_): return [len(str(it)) for it in completions]")
    grpo = f"method=grpo method.rewards={tmp_path}/own.py:length method.num_generations=3 generation.max_new_tokens=4"
    job.run(f"{SFT} peft.dim=2 output_dir={tmp_path}/sft")
    job.run(
        f"{PAIRS} method=dpo peft=lora model.pretrained_model_name_or_path={tmp_path}/sft output_dir={tmp_path}/dpo"
    )
    job.run(f"{ASKED} {grpo} peft=lora model.pretrained_model_name_or_path={tmp_path}/dpo/final")

    def tokenized(row, side):
        turns = [chat()[0], {"role": "user", "content": f"Q:{row['text']}"}]
        prompt = chat_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        reply = chat_tokenizer().encode(f"{row[side]}<|im_end|>")
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    # Stock peft takes DPO's two steps from the first stage's adapter, which is also their reference.
    pairs = [{"chosen": tokenized(row, "good"), "rejected": tokenized(row, "bad")} for row in ROWS]
    model = peft.PeftModel.from_pretrained(reference.load(job.model), tmp_path / "sft/final", is_trainable=True)
    frozen, weights = stock(job, tmp_path / "sft/final"), [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, **{key: it for key, it in reference.ADAM.items() if key != "_target_"} | {"lr": 1e-2}
    )
    for _ in range(2):
        optimizer.zero_grad()
        reference.dpo_loss(model, pairs, frozen)[0].backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    sft, dpo, last = (job.final_weights(tmp_path / name) for name in ("sft", "dpo", "run"))
    expected = peft.get_peft_model_state_dict(model)
    error, update = (
        torch.cat([(other[key] - expected[key]).flatten() for key in expected]).norm() for other in (dpo, sft)
    )
    assert error <= reference.UPDATE_TOLERANCE * update

    # Two steps of Adam move a weight by at most about twice the rate, which a newly drawn adapter would exceed.
    assert 0 < max((last[key] - dpo[key]).abs().max() for key in dpo) < 0.021
    assert json.loads((job.output / "final/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        job.model
    )
    shutil.rmtree(tmp_path / "dpo")
    assert main(["export", str(job.output / "final"), "--merge", "-o", str(tmp_path / "merged")]) == 0
    merged, adapted = reference.load(tmp_path / "merged"), stock(job, job.output / "final")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("lora", ["", "peft.target_modules=[v_proj,lm_head]"], ids=["full", "lora"])
def test_every_command_takes_a_run_a_checkpoint_final_and_best(tmp_path, command, lora):
    job = text_job(tmp_path)
    (tmp_path / "own.py").write_text("STEPS = iter([0, 2, 1])\ndef first(completions, **_): return [next(STEPS)]")
    keys = f"{SFT} {lora} optimizer.lr=0.1 validation_dataset.path={tmp_path}/rows.jsonl"
    best = f"evaluation.metrics={tmp_path}/own.py:first evaluation.best_metric=first evaluation.limit=1"
    job.run(f"{keys} {best} generation.max_new_tokens=1 checkpoint.keep_best=true step_scheduler.val_every_steps=1")
    load = (lambda folder: stock(job, folder)) if lora else reference.load
    models = {1: load(job.output / "best"), 2: load(job.output / "final")}
    answers = {step: greedy(model, 5) for step, model in models.items()}
    assert answers[1] != answers[2]

    def check(name, step):
        path, out = job.output / name, tmp_path / "out"
        shutil.rmtree(out, ignore_errors=True)
        assert command("generate", path, "--prompt", "Hello!", "--max-new-tokens", 5).strip() == answers[step]
        found = json.loads(command("evaluate", path, "--config", job.yaml, *keys.split()))
        assert found["val_loss"] == pytest.approx(job.metrics("val_loss")[step]["val_loss"], rel=1e-5)
        command("export", path, "-o", out, *["--merge"] * bool(lora))
        torch.testing.assert_close(reference.load(out)(TOKENS).logits, models[step](TOKENS).logits, rtol=0, atol=1e-4)
        assert json.loads((out / "training.json").read_text())["val_loss"] == job.metrics("val_loss")[step]["val_loss"]

    check("best", 1)
    check("checkpoints/step_1", 1)
    (job.output / "final").rename(tmp_path / "final")
    check(".", 2)
    (tmp_path / "final").rename(job.output / "final")
    shutil.rmtree(job.output / "checkpoints")
    check(".", 2)

    command("export", job.output / "final", "-o", tmp_path / "half", "--dtype", "bfloat16")
    (file,) = (tmp_path / "half").glob("*.safetensors")
    rounded = {key: tensor.bfloat16() for key, tensor in job.final_weights().items()}
    torch.testing.assert_close(load_file(file), rounded, rtol=0, atol=0)


def test_only_a_base_model_that_is_missing_gets_the_hint_and_it_has_to_be_the_same(tmp_path, command, caplog):
    job = text_job(tmp_path)
    keys = f"{SFT} peft.dim=2 model.overrides.rms_norm_eps=0.5 validation_dataset.path=${{dataset.path}}"
    job.run(keys)
    found = json.loads(command("evaluate", job.output / "final", "--config", job.yaml, *keys.split()))
    assert found["val_loss"] == pytest.approx(job.metrics("val_loss")[-1]["val_loss"], rel=1e-5)
    later = f"{SFT} model.pretrained_model_name_or_path={job.output}"
    assert "it is a checkpoint. `meshtune export` it" in job.refusals([f"{later}/checkpoints/step_2"])[0]
    assert "without the model.overrides" not in caplog.text
    job.trainer(later)
    assert "without the model.overrides that it was trained with: rms_norm_eps=0.5" in caplog.text
    final, moved = job.output / "final", job.model.rename(tmp_path / "moved")
    message = command("generate", final, "-p", "Hello!", code=2)
    assert "If it has moved, name it with --base-model." in message and "model.base_model" not in message
    base = reference.load(moved).from_pretrained(moved, rms_norm_eps=0.5)
    expected = greedy(peft.PeftModel.from_pretrained(base, final), 5)
    assert command("generate", final, "-p", "Hello!", "--max-new-tokens=5", "--base-model", moved).strip() == expected

    command("export", final, "-o", tmp_path / "adapter", "--base-model", moved)
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(moved)
    other = save_tiny_model("llama", tmp_path / "other", vocab_size=384, initializer_range=0.1)
    assert "not the model" in command("export", final, "-o", tmp_path / "out", "--merge", "--base-model", other, code=2)
    (final / "adapter_model.safetensors").unlink()
    assert "--base-model" not in command("generate", final, "-p", "Hello!", "--base-model", moved, code=2)


def run_the_card(folder, capsys):
    card = (folder / "README.md").read_text().split("---\n", 2)[2]
    code = re.match(r"\s*# .*\n\n(`{3,})python\n((?s:.*?))\1\n", card)[2]
    capsys.readouterr()
    exec(code, names := {})
    return capsys.readouterr().out.strip(), names


@pytest.mark.parametrize("lora", ["", "peft.dim=2"], ids=["full", "lora"])
def test_the_card_starts_with_code_that_asks_as_training_did(tmp_path, capsys, lora):
    job = text_job(tmp_path)
    job.run(f"{SFT} {lora}")
    printed, names = run_the_card(job.output / "final", capsys)
    assert names["chat"] == chat()
    assert printed == greedy(stock(job, job.output / "final") if lora else reference.load(job.output / "final"), 64)


def test_the_card_prints_a_new_token(tmp_path, capsys):
    job = text_job(tmp_path)
    job.run(f"{ASKED} dataset.completion=<yes> model.new_tokens=[<yes>] step_scheduler.max_steps=10")
    assert "<yes>" in run_the_card(job.output / "final", capsys)[0]


def test_the_card_runs_without_a_chat_template_and_without_a_tokenizer(job, capsys):
    job.run("step_scheduler.max_steps=1")
    assert run_the_card(job.output / "final", capsys)[0].startswith("tensor([")
    plain = text_job(job.folder / "plain", plain_tokenizer())
    plain.run(SFT)
    names = run_the_card(plain.output / "final", capsys)[1]
    assert names["tokenizer"].decode(names["inputs"]["input_ids"][0]) == f"{chat()[0]['content']}\n\nQ:Hello!"


def test_a_reward_models_card_and_score_agree_on_all_its_forms(tmp_path, capsys, command):
    job = text_job(tmp_path)
    job.run(f"{PAIRS} method=reward peft.dim=2")
    printed, names = run_the_card(job.output / "final", capsys)
    file = write_rows(tmp_path / "chats.jsonl", [{"text": "Hello!", "good": names["chat"][-1]["content"]}])
    command("export", job.output, "-o", tmp_path / "adapter")
    command("export", job.output / "final", "-o", tmp_path / "copy")
    scores = [float(run_the_card(tmp_path / name, capsys)[0]) for name in ("adapter", "copy")]
    scores += [
        json.loads(command("score", job.output / name, file))["score"] for name in ("final", "checkpoints/step_2")
    ]
    assert scores == pytest.approx([float(printed)] * 4, abs=1e-5)
    assert "is a reward model" in command("export", job.output, "-o", tmp_path / "out", "--format", "gguf", code=2)
