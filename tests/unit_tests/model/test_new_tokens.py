import json
import logging
import shutil
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import meshtune
from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.data.formats.prompts import KeptRow
from meshtune.components.engine.probe import Probe
from meshtune.components.generation.questions import Question, Speech
from meshtune.components.generation.reward_model import RewardModel
from meshtune.components.model.language_model import ForwardPath
from meshtune.components.model.new_tokens import untrained_rows
from meshtune.components.model.source import ModelSource
from meshtune.recipes.evaluate import evaluate
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer
from tests.vllm_stand_in import StandIn

KNOWN = len(plain_tokenizer())
NEW = list(range(KNOWN, KNOWN + 3))  # The grown vocabulary is odd.
ADD, LORA = "model.new_tokens=[<a>,<b>,<c>]", "peft.dim=4 peft.alpha=8"
TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
MEGATRON, SP = "distributed.strategy=megatron_fsdp", "distributed.sequence_parallel=true"
MODEL = "model.pretrained_model_name_or_path"
SAMPLING = "validation_dataset.path=${dataset.path} evaluation.metrics=[exact_match] generation.max_new_tokens=1"
TOKENS = torch.tensor([[3, *NEW, 200, 9]])
CHATS = [
    {"messages": [{"role": "user", "content": f"Hello {'world ' * n}"}, {"role": "assistant", "content": reply}]}
    for n, reply in enumerate(["<a> one", "two <b>", "<c>", "tea <|eos|>"])
]

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def with_new_tokens(row):
    return {key: [NEW[token % 3] if token % 4 == 1 else token for token in ids] for key, ids in row.items()}


def token_job(folder, model="llama", spare=0, rows=None, layers=1, **changes):
    """Three steps, of two micro-batches but for the last."""
    rows = rows or [with_new_tokens(row) for row in random_rows(9, longest=12)]
    job = Job.create(folder, model, rows, batch_size=4, vocab_size=KNOWN + spare, num_hidden_layers=layers, **changes)
    job.yaml.write_text(job.yaml.read_text().replace("size: 4", "size: 4\n  local_batch_size: 2"))
    plain_tokenizer().save_pretrained(job.model)
    return job


@torch.no_grad()
def grown(folder):
    model = reference.load(folder)
    stored = model.config.vocab_size
    model.resize_token_embeddings(max(stored, NEW[-1] + 1), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[NEW] = layer.weight[:KNOWN].mean(0)
    if (bias := model.get_output_embeddings().bias) is not None:
        bias[stored:] = bias[:stored].mean()
    return model


def with_stock_lora(job, initial, indices):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", trainable_token_indices=indices)
    model = peft.get_peft_model(grown(job.model), config).get_base_model()
    model.load_state_dict({name: value for name, value in initial.items() if ".lora_A." in name}, strict=False)
    return model


def under_our_names(trace):
    for tensors in (trace.initial, trace.final, *trace.gradients):
        for name in list(tensors):
            tensors[name.replace("token_adapter.trainable_tokens_delta.default", "lora_token_rows")] = tensors.pop(name)
    return trace


def traces_and_first_steps(tied, untied):
    tied.run(f"{ADD} {LORA} {TP} step_scheduler.max_steps=1")
    untied.run(f"{ADD} {TP} step_scheduler.max_steps=1")
    cases = [(tied, f"{LORA} {layout}") for layout in ("", TP, PP, f"{MEGATRON} {CP}")]
    cases += [(tied, PP), (untied, "")]
    found = [(job, case, job.trace(f"{ADD} {case}")) for job, case in cases]
    with patch.object(Probe, "choose_path", return_value=ForwardPath(fused_head=False)):
        return [*found, (untied, f"{LORA} with full logits", untied.trace(f"{ADD} {LORA} {TP} {SP}"))]


def test_new_tokens_train_as_in_stock_code_on_every_layout_and_resume_on_another(tmp_path, caplog):
    tied = token_job(tmp_path / "tied", "gemma2", layers=2)  # Its embedding scales what it looks up.
    untied = token_job(tmp_path / "untied", "phi", spare=1)  # Its head has a bias.
    found = run_on_ranks(2, traces_and_first_steps, tied, untied)[0]
    found += [(untied, case, untied.trace(f"{ADD} {case}")) for case in (LORA, "")]
    assert "Plain path" not in caplog.text
    expected = {}
    for job, case, trace in found:
        if (key := (job.folder, LORA in case)) not in expected:
            indices = NEW if job == tied else {"model.embed_tokens": NEW, "lm_head": NEW}
            model = with_stock_lora(job, trace.initial, indices) if LORA in case else grown(job.model)
            expected[key] = under_our_names(reference.train(model, job.batches))
        torch.testing.assert_close(trace.initial, expected[key].initial, rtol=0, atol=1e-7)
        reference.assert_same_training(trace, expected[key], case)

    tied.run(f"{ADD} {LORA}")
    untied.run(ADD)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tied.output / "final").get_base_model()
    for job, model in ((tied, adapted), (untied, reference.load(untied.output / "final"))):
        wanted, resumed = expected[job.folder, job is tied], reference.Trace(final=dict(model.named_parameters()))
        assert [line["loss"] for line in job.metrics()] == pytest.approx(wanted.losses, rel=1e-5)
        assert reference.update_error(under_our_names(resumed), wanted) <= reference.UPDATE_TOLERANCE


@pytest.mark.parametrize(("model", "spare"), [("phi", 1), ("llama", 8)])
def test_stock_peft_loads_the_rows_and_every_export_agrees(tmp_path, model, spare):
    job, again = token_job(tmp_path, model, spare), tmp_path / "again"
    result = meshtune.train(
        job.yaml, [ADD, *LORA.split(), "optimizer.lr=0.05", "model.eos_token=<c>", "model.pad_token=<b>"]
    )
    assert main(["export", str(job.output), "--merge", "-o", str(tmp_path / "merged")]) == 0
    assert main(["export", str(job.output), "-o", str(again)]) == 0
    expected = reference.load(tmp_path / "merged")(TOKENS).logits
    assert (expected - grown(job.model)(TOKENS).logits).abs().max() > 0.1
    for adapted in (
        *map(peft.AutoPeftModelForCausalLM.from_pretrained, (job.output / "final", again)),
        result.load_model(),
    ):
        torch.testing.assert_close(adapted(TOKENS).logits, expected, rtol=0, atol=2e-5)
    assert max(map(len, job.final_weights().values())) < KNOWN
    assert main(["export", str(job.output / "final"), "--merge", "-o", str(tmp_path / "of_final")]) == 0
    for name in ("merged", "of_final"):
        assert json.loads((tmp_path / name / "config.json").read_text())["eos_token_id"] == NEW[2]
    for folder in (job.output / "final", again, tmp_path / "merged"):
        tokenizer, generation = AutoTokenizer.from_pretrained(folder), GenerationConfig.from_pretrained(folder)
        assert tokenizer.encode("<a><b><c>") == NEW and tokenizer.decode(NEW, skip_special_tokens=True) == ""
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (NEW[2], NEW[1])
        assert (generation.eos_token_id, generation.pad_token_id) == ([NEW[2], 2], NEW[1])


@pytest.mark.parametrize("indices", [[NEW[2], 70, NEW[0], NEW[1]], {"embed_tokens": NEW, "lm_head": [5, *NEW]}])
def test_stock_pefts_adapter_with_new_tokens_is_merged_or_trains_on(tmp_path, indices):
    # 70 is the padding token, whose row gets no gradient from a look-up.
    rows = [{"input_ids": ids, "labels": ids} for ids in ([70, *NEW, 5], [NEW[1], 70, 5, NEW[0]])] * 4
    job, adapter = token_job(tmp_path, rows=rows, tie_word_embeddings=isinstance(indices, list)), tmp_path / "adapter"
    model = reference.load(job.model)
    model.resize_token_embeddings(NEW[-1] + 1)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=indices))
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(adapter)
    expected = reference.train(model.get_base_model(), job.batches)
    assert job.trace(f"{MODEL}={adapter} peft=lora").losses == pytest.approx(expected.losses, rel=1e-5)
    assert job.trainer(f"{MODEL}={adapter}").compute_gradients(1).loss == pytest.approx(expected.losses[0], rel=1e-5)
    assert verify(load_config(job.yaml, [f"{MODEL}={adapter}", "peft=lora"]), steps=1)


@pytest.mark.parametrize(
    "keys",
    [
        "peft=lora method=dpo method.reference={model}",
        "peft=lora method=reward optimizer._target_=torch.optim.Muon",
        "peft=lora method=distill method.teacher={teacher}",
        "peft=lora method=grpo method.rewards=[{reward}:total] method.beta=0.1 generation.max_new_tokens=2",
    ],
)
def test_verify_passes_for_each_kind_of_second_model_and_head(tmp_path, keys):
    rows = [{side: with_new_tokens(row) for side, row in pair.items()} for pair in random_pairs(4)]
    rows = [{"input_ids": [5, NEW[0], n]} for n in range(4)] if "grpo" in keys else None if "distill" in keys else rows
    job, reward = token_job(tmp_path, rows=rows), tmp_path / "reward.py"
    teacher = save_tiny_model("llama_biases", tmp_path / "teacher", vocab_size=KNOWN + 2)
    shutil.copytree(
        job.model, teacher, ignore=shutil.ignore_patterns("*.safetensors", "config.json"), dirs_exist_ok=True
    )
    reward.write_text("def total(completion_ids, **_):\n    return [float(sum(ids)) for ids in completion_ids]\n")
    keys = keys.format(model=job.model, teacher=teacher, reward=reward)
    assert verify(load_config(job.yaml, [ADD, "optimizer.lr=0.05", *keys.split()]), steps=2)


def test_whole_tables_in_an_adapter_grow_too(tmp_path):
    job = token_job(tmp_path)
    result = meshtune.train(job.yaml, [ADD, "peft.modules_to_save=[embed_tokens,lm_head]"])
    loss = reference.mean_loss(result.load_model(), job.batches[0]).item()
    assert job.trainer(f"{MODEL}={job.output}").compute_gradients(1).loss == pytest.approx(loss, rel=1e-5)


def test_frozen_spare_rows_are_exported_as_the_run_had_them(tmp_path, caplog):
    job = token_job(tmp_path, "phi", spare=1)
    job.run(f"{ADD} model.freeze=[embed,lm_head] step_scheduler.max_steps=1")
    assert "lm_head is frozen, so the model cannot learn to write '<a>', '<b>', '<c>'" in caplog.text
    assert main(["export", str(job.output), "-o", str(tmp_path / "out")]) == 0
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), job.final_weights(), rtol=0, atol=0)


@pytest.mark.parametrize("lora", ["", LORA], ids=["full", "lora"])
def test_a_named_tokenizer_does_not_make_trained_tokens_new_again(tmp_path, lora):
    job = token_job(tmp_path)
    keys = f"{ADD} {lora} model.tokenizer={job.model} validation_dataset.path=${{dataset.path}}"
    job.run(f"{keys} optimizer.lr=0.05 step_scheduler.max_steps=1")
    found = job.trainer(f"{keys} {MODEL}={job.output}").validate()["loss"]
    assert found == pytest.approx(job.metrics("val_loss")[-1]["val_loss"], rel=1e-5)


def test_a_reward_model_starts_from_an_adapter_with_rows_in_its_head(tmp_path):
    job, pairs = token_job(tmp_path, "phi"), write_rows(tmp_path / "pairs.jsonl", random_pairs(4))
    job.run(f"{ADD} {LORA} step_scheduler.max_steps=1")
    (rows,) = [tensor for key, tensor in job.final_weights().items() if "embed_tokens" in key]
    keys = f"{MODEL}={job.output} method=reward dataset.path={pairs}"
    assert torch.equal(job.trainer(keys).engine.sharder.whole("model.embed_tokens.weight")[NEW], rows)
    assert trained_rows(job.trainer(f"{keys} peft=lora")) == {"model.embed_tokens": NEW}


def test_rewards_read_the_new_tokens_of_a_reply(tmp_path):
    job = token_job(tmp_path)
    source = ModelSource.open(load_config(job.yaml, [ADD, "model.pad_token=<c>"]).model)
    speech, hello = Speech(source), source.tokenizer.encode("Hello")
    said = [NEW[1], source.tokenizer.bos_token_id, NEW[2], NEW[0]]
    answer = speech.answer(Question(np.array(hello), "", KeptRow.loads(None), None), SimpleNamespace(said=said))
    assert answer.text == "<b><a>"
    RewardModel(source, engine := Mock(**{"score.return_value": [0]}), speech)([answer])
    assert engine.score.call_args[0][0][0].input_ids.tolist() == [*hello, NEW[1], NEW[0], KNOWN - 1]


@pytest.mark.parametrize(
    ("template", "ends"), [(None, 2), ("{% for turn in messages %}{{ turn.content }}\n{% endfor %}", 0)]
)
def test_a_reply_that_spells_a_marker_does_not_end_its_turn_for_a_reward_model(tmp_path, template, ends):
    job, tokenizer = Job.create(tmp_path, vocab_size=len(chat_tokenizer())), chat_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(job.model)
    source, engine = ModelSource.open(load_config(job.yaml).model), Mock(**{"score.return_value": [0]})
    chat, reply = [{"role": "user", "content": "Hello"}], "one<|im_end|>two"
    question = Question(np.array([1]), "", KeptRow.loads(None)._replace(chat=chat), None)
    RewardModel(source, engine, Speech(source))([SimpleNamespace(question=question, text=reply)])
    ids = engine.score.call_args[0][0][0].input_ids.tolist()
    whole = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": reply}], tokenize=False)
    assert tokenizer.decode(ids) == whole and ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == ends


def test_vllm_gets_trained_spare_rows_merged_in(tmp_path):
    job = token_job(tmp_path, spare=8)
    with StandIn(job.model) as server:
        more = f"model.new_tokens=[{','.join(f'<{n}>' for n in range(9))}] {SAMPLING} generation.vllm.url={server.url}"
        assert job.refusals([more])[0].startswith("generation.vllm: new tokens")
        job.run(f"{ADD} {LORA} optimizer.lr=0.05 {SAMPLING} generation.vllm.url={server.url}")
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(job.output / "final")
    torch.testing.assert_close(server.model(TOKENS).logits, trained(TOKENS).logits, rtol=0, atol=2e-5)


def chat_job(folder, tokenizer):
    job = Job.create(folder, rows=CHATS, batch_size=2, vocab_size=len(tokenizer), num_hidden_layers=1)
    tokenizer.save_pretrained(job.model)
    return job


def trained_rows(trainer):
    return getattr(trainer.config.peft, "others", {}).get("trainable_token_indices")


def test_the_data_means_new_tokens_and_a_later_run_goes_on_with_them(tmp_path, capsys, caplog):
    job = chat_job(tmp_path, plain_tokenizer())
    keys = "model.new_tokens=[<a>,<b>,<c>,<|im_start|>,<|im_end|>]", "dataset.chat_template=chatml"
    keys += "peft=lora", "validation_dataset.path=${dataset.path}"
    meshtune.train(job.yaml, keys)
    assert "transformers 5 only" not in caplog.text
    assert GenerationConfig.from_pretrained(job.output / "final").eos_token_id[0] == KNOWN + 4
    found = evaluate(str(job.output), load_config(job.yaml, keys))["val_loss"]
    assert found == pytest.approx(job.metrics("val_loss")[-1]["val_loss"], rel=1e-5)
    assert main(["plan", "--config", str(job.yaml), *keys, "--world-size", "2"]) == 0
    assert main(["generate", str(job.output), "--evaluate", "--max-new-tokens", "2"]) == 0
    assert "base   exact match" in capsys.readouterr().out

    later = job.trainer(f"{MODEL}={job.output} peft=lora")
    assert trained_rows(later) == list(range(KNOWN, KNOWN + 5))
    labels = [set(sample.labels.tolist()) for step in (1, 2) for sample in later.batches[step]]
    assert all(token in own for token, own in zip(NEW, labels, strict=False)) and KNOWN - 1 not in labels[3]
    assert "export --merge" in job.refusals([f"{MODEL}={job.output} peft=lora model.new_tokens=[<d>]"])[0]
    with pytest.raises(UserError, match=r"model\.new_tokens was"):
        meshtune.train(job.yaml, [keys[0].replace("]", ",<d>]"), *keys[1:]])


def test_untrained_markers_are_found_by_their_rows_or_by_the_template(tmp_path, caplog):
    job, markers = chat_job(tmp_path, chat_tokenizer()), [KNOWN, KNOWN + 1]
    assert trained_rows(job.trainer("peft=lora")) is None
    job.run("peft=lora step_scheduler.max_steps=1")

    base = tmp_path / "base"
    model = reference.load(job.model)
    model.lm_head.weight.data[markers] = model.lm_head.weight.data[300] + 1e-4
    model.save_pretrained(base)
    chat_tokenizer().save_pretrained(base)
    assert trained_rows(job.trainer(f"{MODEL}={base} peft=lora")) == markers
    assert "'<|im_start|>', '<|im_end|>', which the model was not trained on" in caplog.text
    assert trained_rows(job.trainer(f"{MODEL}={base} peft.train_unseen_tokens=false")) is None
    assert trained_rows(job.trainer(f"{MODEL}={base} peft.modules_to_save=[lm_head]")) is None
    assert caplog.text.count("may never learn") == 2

    (job.model / "chat_template.jinja").unlink()
    keys = "peft=lora dataset.chat_template=chatml"
    assert trained_rows(job.trainer(keys)) == markers
    job.run(f"{keys}")  # A run that began without the rows goes on without.
    assert len(job.metrics()) == 2 and not any("token" in key for key in job.final_weights() if "embed" in key)


def test_rows_count_as_untrained_at_zero_at_the_mean_and_on_another():
    table = torch.randn(5000, 32, generator=torch.Generator().manual_seed(0)) + 3
    table[1], table[2], table[4500], table[4] = 0, table.mean(0), table[7] + 0.01, table[8] + 0.3
    assert untrained_rows(table.bfloat16(), [0, 1, 2, 4, 4500, 4999]) == {1, 2, 4500}


def test_a_larger_tokenizer_makes_the_model_grow(tmp_path, caplog):
    job, larger = token_job(tmp_path), tmp_path / "larger"
    plain_tokenizer(markers=("<a>", "<b>", "<c>")).save_pretrained(larger)
    job.run(f"model.tokenizer={larger}")
    assert ("meshtune.recipes.tokens", logging.WARNING) in [entry[:2] for entry in caplog.record_tuples]
    expected = reference.train(grown(job.model), job.batches)
    found = reference.Trace(final=dict(AutoModelForCausalLM.from_pretrained(job.output / "final").named_parameters()))
    assert reference.update_error(found, expected) <= reference.UPDATE_TOLERANCE

    # The model's own does so only if the data needs it.
    shutil.copytree(larger, job.model, dirs_exist_ok=True)
    assert job.trainer().source.vocab_size == KNOWN + 3
    job = Job.create(tmp_path, vocab_size=KNOWN)
    assert job.trainer().source.vocab_size == KNOWN


def test_a_checkpoint_from_before_models_grew_goes_on(tmp_path):
    job, larger = token_job(tmp_path, rows=random_rows(5)), tmp_path / "larger"
    plain_tokenizer(markers=("<a>",)).save_pretrained(larger)
    job.run("step_scheduler.max_steps=1")
    checkpoint = job.output / "checkpoints/step_1"
    Manifest(**vars(Manifest.read(checkpoint)) | {"vocab_size": None}).write(checkpoint)
    job.run(f"model.tokenizer={larger}")
    assert json.loads((job.output / "final/config.json").read_text())["vocab_size"] == KNOWN


def test_what_cannot_work_is_refused_or_warned_of(tmp_path, caplog):
    job = token_job(tmp_path)
    job.trainer(f"{ADD} model.freeze=[embed]")
    assert "model.embed_tokens is frozen, so the model cannot learn what '<a>', '<b>', '<c>' mean" in caplog.text
    expected = {
        "model.eos_token=<end>": "list it in model.new_tokens",
        "model.new_tokens=[a]": "ordinary token",
        "model.new_tokens=['']": "model.new_tokens",
        f"{ADD} peft.modules_to_save=[lm_head]": "all or none of them in peft.modules_to_save",
        f"{ADD} peft.target_modules=[embed_tokens]": "out of peft.target_modules",
    }
    for message, wanted in zip(job.refusals(expected), expected.values(), strict=True):
        assert wanted in message
