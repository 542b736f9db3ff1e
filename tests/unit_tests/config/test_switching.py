"""Files in the spelling of TRL, axolotl and LLaMA-Factory."""

import json
import logging
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import get_scheduler

import meshtune
from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config import validation
from meshtune.components.config.loader import load_for_ranks
from meshtune.components.config.schema import Config
from meshtune.components.config.switching.by_table import translate
from meshtune.components.config.switching.rules import To
from meshtune.components.config.switching.tools import TOOLS, tool_of
from tests.tiny_models import write_rows
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.config.local import PAIRS, save_model
from tests.unit_tests.data.helpers import TOKENIZER, assistant, replies_of, texts_of, user
from tests.unit_tests.data.helpers import load as load_data

TRL = "model_name_or_path: a/b\ndataset_name: c/d\n"
AXOLOTL = "base_model: a/b\ndatasets: [{path: c/d, type: chat_template}]\nlearning_rate: 2e-4\nmicro_batch_size: 2\n"
FACTORY = "model_name_or_path: a/b\ndataset: c/d\ndataset_dir: ONLINE\n"
FACTORY_V1 = "model: a/b\ntrain_dataset: c/d\n"
OURS = "model: {pretrained_model_name_or_path: a/b}\ndataset: {path: c/d}\n"
LORA = "adapter: lora\nlora_r: 4\nlora_alpha: 12\n"
BATCH = "step_scheduler.global_batch_size"
CHATS = [{"messages": [user("Order " * n), assistant("Thank you. " * (5 - n))]} for n in range(1, 5)]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="job.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def value_at(config, key):
    value = config.model_dump(mode="json")
    for part in key.split("."):
        value = value[int(part) if part.isdigit() else part]
    return value


@pytest.mark.parametrize(
    "text, overrides, expected",
    [
        (
            TRL,
            "",
            f"{{{BATCH}: 8, optimizer.lr: 2.e-5, optimizer.weight_decay: 0, lr_scheduler.lr_decay_style: linear,"
            " step_scheduler.num_epochs: 3, dataset.max_length: 1024, dataset.train_on: completion, peft: null}",
        ),
        (
            TRL + "use_peft: true\nmax_steps: 7\nnum_train_epochs: 1\nmax_length: null\nmax_grad_norm: 0",
            "method=reward",
            "{peft.dim: 16, peft.alpha: 32, peft.dropout: 0.05, peft.target_modules: null, optimizer.lr: 1.e-4,"
            " step_scheduler.num_epochs: null, dataset.max_length: 131072, clip_grad_norm.max_norm: null}",
        ),
        (
            TRL + "loss_type: [hinge, sft]\nloss_weights: [1, 0.2]\nlr_scheduler_type: constant\nwarmup_steps: 9",
            "",
            "{method.name: dpo, method.loss: hinge, method.sft_weight: 0.2, optimizer.lr: 1.e-6,"
            " lr_scheduler.lr_warmup_steps: 0}",
        ),
        (
            TRL + "eval_strategy: steps\nlogging_steps: 7\nsave_total_limit: 0",
            "",
            "{step_scheduler.val_every_steps: 7, checkpoint.keep_last: null}",
        ),
        (TRL + "evaluation_strategy: epoch", "", "{validation_dataset.split: test}"),
        (TRL + "desirable_weight: 2", "", "{method.name: kto, method.beta: 0.1, dataset.shuffle: false}"),
        (
            TRL + "reward_funcs: [accuracy_reward, my.reward]\nscale_rewards: false\nnum_processes: 4",
            "--num_generations 16",
            f"{{{BATCH}: 2, method.rewards: [trl.rewards.accuracy_reward, my.reward], method.scale_rewards: none,"
            " generation.max_new_tokens: 512, method.beta: 0}",
        ),
        (
            TRL + "eval_strategy: epoch\nsave_strategy: no\nmodel_revision: 1e5\nreport_to: [wandb]\nrun_name: x",
            "--use_peft --lora_target_modules q_proj peft.dim=3 learning_rate=0.5",
            "{validation_dataset.split: test, step_scheduler.val_every_steps: epoch, checkpoint.enabled: false,"
            " model.revision: '1e5', wandb.name: x, peft.dim: 3, peft.target_modules: [q_proj], optimizer.lr: 0.5}",
        ),
        (
            AXOLOTL + "gradient_accumulation_steps: 3\nlora_r: 4\nchat_template:",
            "",
            f"{{{BATCH}: 6, dataset.max_length: 512, lr_scheduler.lr_decay_style: cosine, peft: null,"
            " lr_scheduler.lr_warmup_ratio: 0.03, step_scheduler.num_epochs: 1, dataset.train_on: replies}",
        ),
        (AXOLOTL + "warmup_steps: 0\nwarmup_ratio: 0.1", "", "{lr_scheduler.lr_warmup_ratio: null}"),
        (
            AXOLOTL + LORA + "lora_target_linear: true\nbatch_size: 8\ndp_shard_size: 2\ntensor_parallel_size: 2",
            "loraplus_lr_ratio=4 cosine_min_lr_ratio=0.1 optimizer.lr=0.01",
            f"{{{BATCH}: 16, peft.target_modules: all-linear, peft.alpha: 12, peft.dropout: 0, param_groups.0.lr: 0.04,"
            " lr_scheduler.min_lr: 0.001, peft.train_unseen_tokens: false}",
        ),
        (
            AXOLOTL + "sample_packing: true\nunfrozen_parameters: [lm_head.weight]\nspecial_tokens: {eos_token: <e>}",
            "dataset.max_length=99 optimizer=muon tokens=[<e>]",
            r"{packed_sequence.packed_sequence_size: 99, model.freeze: ['^(?!lm_head\.weight)'], model.eos_token: <e>,"
            " model.new_tokens: [<e>], optimizer.adjust_lr_fn: match_rms_adamw}",
        ),
        (AXOLOTL + "test_datasets: [{path: c/d-v1.5}]", "", "{validation_dataset.0.split: test}"),
        (AXOLOTL + "test_datasets: [{path: c/d}]\nrl: dpo", "", "{validation_dataset.0.split: train}"),
        (
            AXOLOTL + "default_system_message: Hi\nchat_template: chatml\nchat_template_jinja: '{{ x }}'",
            "datasets.0.field_messages=conversations",
            "{dataset.system: null, dataset.chat_template: chatml, dataset.messages: conversations}",
        ),
        (
            AXOLOTL + "test_datasets: [{path: a.json, type: alpaca}]",
            "dataset.chat_template=chatml",
            "{dataset.chat_template: chatml, validation_dataset.0.chat_template: null}",
        ),
        (AXOLOTL + "rl: simpo\ncpo_alpha: 0", "", "{method.name: simpo, method.beta: 0.1, method.gamma: 0.5}"),
        (
            AXOLOTL + "rl: grpo\ntrl: {reward_funcs: [my.reward], num_generations: 2, beta: 0.01}",
            "",
            f"{{{BATCH}: 1, method.beta: 0.01}}",
        ),
        (
            "base_model: a/b\nlearning_rate: 1\ndatasets:\n- {path: json, data_files: a.json, type: completion}\n"
            "- {path: c/d, type: {field_instruction: q, field_output: a, format: '${x} {instruction}:'}}",
            "dataset.limit=5",
            "{dataset.0.path: a.json, dataset.0.text: '{text}', dataset.1.prompt: '${x} {q}:', dataset.1.limit: 5}",
        ),
        (
            FACTORY + "lora_rank: 32",
            "",
            f"{{{BATCH}: 8, optimizer.lr: 5.e-5, peft.alpha: 64, peft.dropout: 0, peft.target_modules: all-linear,"
            " precision: fp32, dataset.max_length: 2048, step_scheduler.num_epochs: 3}",
        ),
        (FACTORY + "eval_dataset: e/f\nmax_samples: 9", "", "{dataset.limit: 9, validation_dataset.0.limit: 9}"),
        (FACTORY + "stage: dpo\npref_loss: simpo", "", "{method.name: simpo, method.beta: 0.1, optimizer.lr: 5.e-5}"),
        (
            FACTORY + "stage: dpo\nadapter_name_or_path: earlier\nlora_rank: 2",
            "",
            "{model.pretrained_model_name_or_path: earlier, model.base_model: a/b, method.reference: a/b}",
        ),
        (FACTORY + "stage: pt\nfinetuning_type: full", "", "{packed_sequence.packed_sequence_size: 2048, peft: null}"),
        (
            FACTORY_V1 + "peft_config: {name: lora}\nmicro_batch_size: 3",
            "num_processes=4 cp_size=2",
            f"{{{BATCH}: 6, optimizer.lr: 1.e-4, optimizer.weight_decay: 0.01, lr_scheduler.lr_decay_style: constant,"
            " peft.dim: 8, peft.alpha: 16, peft.dropout: 0.05}",
        ),
    ],
)
def test_each_tool_keeps_its_own_defaults(write, text, overrides, expected):
    config, expected = load_config(write(text), overrides.split()), yaml.safe_load(expected)
    assert {key: value_at(config, key) for key in expected} == expected


def test_the_batch_counts_the_ranks_of_the_file_or_else_of_the_launch(write, monkeypatch, caplog):
    def batch(*overrides, ranks=None):
        return load_for_ranks(write(AXOLOTL), overrides, ranks).step_scheduler.global_batch_size

    assert batch(ranks=4) == batch("distributed.tp_size=2", ranks=4) == 8
    assert batch("num_processes=3", ranks=4) == batch("slurm.nodes=3") == 6
    assert batch("context_parallel_size=2", ranks=4) == 4
    assert "num_processes=N" not in caplog.text
    assert batch() == 2 and "set num_processes=N" in caplog.text
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "5")
    assert batch() == 10


@pytest.mark.parametrize(
    "text, keys",
    [
        (TRL + "use_peft: true\nload_in_8bit: true\nneftune_noise_alpha: 5\nnovel_key: 1", 3),
        (AXOLOTL + LORA + "load_in_8bit: true\nqat: {weight_dtype: nvfp4}\nplugins: [a.B]\nrl: simpo", 4),
        (
            FACTORY
            + "quantization_bit: 4\nquantization_method: hqq\nuse_galore: true\nval_size: 100\ntemplate: vicuna",
            4,
        ),
        (FACTORY_V1 + "quant_config: {name: bnb, quantization_bit: 8}", 1),
    ],
)
def test_a_refusal_names_every_key_with_the_override_that_runs_without_it(write, text, keys):
    with pytest.raises(UserError, match="cannot be translated") as refusal:
        load_config(write(text))
    lines = str(refusal.value).splitlines()[1:]
    overrides = [line.rpartition(" set ")[2].rstrip(".") for line in lines]
    assert [line.split(":")[0].strip() for line in lines] == [override.split("=")[0] for override in overrides]
    assert len(lines) == keys and load_config(write(text), overrides)


@pytest.mark.parametrize(
    "text, name, message",
    [
        (TRL + "beta: 0.2", "job.yaml", "does not say which it is for"),
        (TRL, "rloo_config.yaml", "TRL's rloo has no equal"),
        (TRL + "loss_type: apo_zero", "dpo.yaml", "loss_type: meshtune has one of"),
        (TRL + "datasets: [{path: json, data_files: a.json, split: 'train[:9%]'}]", "job.yaml", "0.split: .* no slice"),
        (TRL + "optim: adafactor", "job.yaml", "optim: meshtune has no adafactor"),
        (TRL + "reward_funcs: [a.b]\nnum_generations: 3", "job.yaml", "no multiple of num_generations"),
        (AXOLOTL + "gradient_accumulation_steps: many", "job.yaml", "gradient_accumulation_steps: should be a number"),
        (AXOLOTL.replace("path", "roles: {user: [human, gpt]}, path"), "job.yaml", "from gpt as one from user"),
        (FACTORY + "stage: ppo", "job.yaml", "stage: meshtune has no ppo"),
    ],
)
def test_what_has_no_equal_is_refused(write, text, name, message):
    with pytest.raises(UserError, match=message):
        load_config(write(text, name))


def test_no_value_of_any_key_gives_a_traceback(caplog):
    caplog.set_level(logging.ERROR, "meshtune")
    outcomes = set()
    for text in (TRL + "use_peft: true\nloss_type: ipo", AXOLOTL + LORA + "rl: dpo", FACTORY, FACTORY_V1):
        written = yaml.safe_load(text)
        tool = tool_of(written)
        for key in [key for key, rule in tool.table.items() if isinstance(rule, To)]:
            for value in ("x", -1, True, [{}], {"a": 1}):
                try:
                    outcomes.add(type(translate(tool, written | {key: value}, [], Path("job.yaml"), 1)))
                except UserError:
                    outcomes.add(UserError)
    assert outcomes == {tuple, UserError}


def test_every_table_names_keys_that_exist():
    known = {*validation._all_keys(Config), "optimizer.betas", "optimizer.eps", ""}
    known |= {f"optimizer.{name}" for name in ("momentum", "nesterov", "ns_steps")}
    assert not {rule.ours for tool in TOOLS for rule in tool.table.values() if isinstance(rule, To)} - known


@pytest.mark.parametrize("text", [TRL, AXOLOTL + LORA, FACTORY], ids=["trl", "axolotl", "factory"])
def test_the_command_prints_a_file_of_ours_and_accounts_for_every_key(write, text, capsys, caplog):
    text += "logging_steps: 1\nhub_token: sesame\ndeepspeed: zero3.json\nweight_decay: 0.1\nfp16: false\n"
    assert main(["config", "--config", str(write(text))]) == 0
    printed = capsys.readouterr().out
    assert not [key for key in yaml.safe_load(text) if key not in caplog.text]
    assert "sesame" not in printed + caplog.text
    config = load_config(write(text))
    caplog.clear()
    assert load_config(write(printed)) == config and not caplog.text


def test_llama_factorys_names_are_looked_up_above_the_file(write, tmp_path, monkeypatch):
    entries = {
        "own": {"file_name": "own.json", "columns": {"prompt": "q", "query": "extra", "response": "a"}},
        "hub": {"hf_hub_url": "c/d", "formatting": "sharegpt", "columns": {"messages": "dialogue"}},
        "photos": {"file_name": "sets/photos.json", "columns": {"images": "pictures"}},
        "films": {"file_name": "films.json", "columns": {"videos": "videos"}},
    }
    for folder in ("data", "examples"):
        (tmp_path / folder).mkdir()
    write(json.dumps(entries), "data/dataset_info.json")
    file = write("model_name_or_path: a/b\ndataset: own, hub\nmax_samples: 9", "examples/job.yaml")
    monkeypatch.chdir("examples")
    own, hub = load_config(file).datasets
    assert (own.path, own.prompt, own.completion) == (str(tmp_path / "data/own.json"), "{q}\n{extra}", "{a}")
    assert (hub.path, hub.messages, hub.limit, own.limit) == ("c/d", "dialogue", 9, 9)
    assert load_config(file, ["dataset.path=mine.csv"]).dataset.prompt is None
    photos = load_config(file, ["dataset=photos", "freeze_vision_tower=false"])
    assert (photos.datasets[0].image, photos.datasets[0].image_folder) == ("{pictures}", str(tmp_path / "data"))
    assert photos.model.freeze == () and load_config(file, ["dataset=photos"]).model.freeze is None
    for name, message in (("films", "columns.videos: meshtune has no"), ("owm", "Did you mean 'own'")):
        with pytest.raises(UserError, match=message):
            load_config(file, [f"dataset={name}"])


@pytest.mark.parametrize(
    "key, hint",
    [
        ("learning_rate", "Did you mean 'optimizer.lr'?"),
        ("optimizer.learning_rate", "Did you mean 'lr'?"),
        ("gradient_accumulation_steps", f"'{BATCH}'? It is the batch of one device, times the accumulation steps"),
        ("step_scheduler.batch_size", f"'{BATCH}'?"),
        ("base_model", "Did you mean 'model.pretrained_model_name_or_path'?"),
        ("wandb.run_name", "Did you mean 'wandb.name'?"),
        ("peft.r", "Did you mean 'peft.dim'?"),
        ("peft.lora_alpha", "Did you mean 'peft.alpha'?"),
        ("model_name_or_path", "Did you mean 'model.pretrained_model_name_or_path'?"),
        ("model.name", "Did you mean 'model.pretrained_model_name_or_path'?"),
        ("lr_scheduler.warmup_ratio", "Did you mean 'lr_scheduler.lr_warmup_ratio'?"),
        ("validation_dataset.cutoff_len", "Did you mean 'validation_dataset.max_length'?"),
        ("dataset.type", "Did you mean 'dataset.format'?"),
        ("model.load_in_4bit", "Did you mean 'quantization.load_in_4bit'?"),
        ("model.quantization_config", "Did you mean 'quantization'?"),
        ("quantization.load_in_8bit", "meshtune has no 8-bit weights"),
        ("distributed.expert_parallel_size", "Did you mean 'distributed.ep_size'?"),
        ("model.attn_implementation", "meshtune needs none"),
        *((key, "Choose from") for key in ("dataset.min_length", "dataset.precisions", "peft.path", "model.dropout")),
        *((key, "Choose from") for key in ("checkpoint.type", "distributed.sp_size", "decision", "peft.bias")),
    ],
)
def test_a_key_of_theirs_in_our_file_gets_the_right_hint_or_no_guess(write, key, hint):
    with pytest.raises(UserError) as error:
        load_config(write(OURS + "validation_dataset: {path: e}"), [f"{key}=1"])
    assert hint in str(error.value) and ("Did you mean" in str(error.value)) == ("?" in hint)


def texts_and_replies(config, **kind):
    corpus = load_data(**config.datasets[0].model_dump(exclude_defaults=True), **kind)
    return texts_of(corpus), replies_of(corpus)


def test_a_lone_file_is_the_split_train(write, tmp_path):
    write_rows(tmp_path / "rows.jsonl", CHATS)
    config = load_config(write(AXOLOTL), ["datasets=[{path: rows.jsonl, type: chat_template, split: train}]"])
    assert len(texts_and_replies(config)[0]) == len(CHATS)


@pytest.mark.parametrize(
    "method, wording, expected",
    [
        ("", "{field_instruction: q, field_input: more, field_output: good}", ["Hi you Yes"]),
        (
            "",
            "{field_instruction: q, field_output: good, system_prompt: 'Be {kind}', system_format: '[{system}]',"
            " format: '<|im_start|>{instruction}:', no_input_format: '<|im_start|>{instruction}:'}",
            ["[Be {kind}]<|im_start|>Hi:Yes"],
        ),
        (
            "rl: dpo",
            "{field_prompt: q, field_system: more, field_chosen: good, field_rejected: bad,"
            " prompt_format: '{system}/{prompt}:', chosen_format: '{chosen}!'}",
            ["you/Hi:Yes!", "you/Hi:No"],
        ),
        ("rl: kto", "{field_prompt: q, field_completion: bad, field_label: up}", ["HiNo"]),
    ],
)
def test_axolotls_own_wordings_give_its_text(write, tmp_path, method, wording, expected):
    row = {"q": "Hi", "more": "you", "good": "Yes", "bad": "No", "up": False} | ({"system": "Unused"} if method else {})
    write_rows(tmp_path / "rows.jsonl", [row])
    config = load_config(write(AXOLOTL + method), [f"datasets=[{{path: rows.jsonl, type: {wording}}}]"])
    texts, _ = texts_and_replies(config, pairs="dpo" in method, rating="label" if "kto" in method else None)
    assert [text.removeprefix(TOKENIZER.bos_token or "") for text in texts] == [
        text + TOKENIZER.eos_token for text in expected
    ]
    assert config.datasets[0].parse_special_tokens


@pytest.mark.parametrize(
    "entry, present, absent",
    [
        ({"formatting": "sharegpt"}, "Shared", "Order"),
        ({"formatting": "sharegpt", "columns": {"messages": "conversations"}}, "Shared", "Order"),
        ({"columns": {"prompt": "instruction", "query": "input", "response": "output"}}, "Default", "Earlier"),
        ({"columns": {"system": "system", "history": "history"}}, "Own Earlier", "Default"),
        ({"columns": {"prompt": "instruction", "query": "input", "chosen": "chosen"}}, "Add<|im_end|>", "Add\n"),
    ],
)
def test_llama_factorys_entry_decides_which_columns_count(write, tmp_path, entry, present, absent):
    row = {"instruction": "Add", "input": "", "output": "3", "system": "Own", "history": [["Earlier", "Yes"]]}
    if "formatting" in entry:
        row = CHATS[0] | {"conversations": [user("Shared"), assistant("Yes")]}
    pairs = "chosen" in entry.get("columns", {})
    write_rows(tmp_path / "rows.jsonl", [row | ({"chosen": "3", "rejected": "4"} if pairs else {})])
    write(json.dumps({"rows": {"file_name": "rows.jsonl", **entry}}), "dataset_info.json")
    file = write("model_name_or_path: a/b\ndataset: rows\ndataset_dir: .\ndefault_system: Default\ntemplate: chatml")
    text = texts_and_replies(load_config(file), pairs=pairs)[0][0]
    assert all(word in text for word in present.split()) and absent not in text


@pytest.mark.parametrize(
    "text, warning",
    [
        (TRL + "dataset_text_field: text", "set dataset.format=text"),
        (AXOLOTL.replace(", type: chat_template", "") + "rl: dpo", "dataset.chat_template=none"),
        (AXOLOTL.replace("chat_template", "{field_output: a}"), "a column `input` is not used"),
        (FACTORY + "enable_thinking: false", "reasoning is not taken out"),
        (FACTORY + "template: empty", "a reply ends with EOS"),
    ],
)
def test_other_tokens_than_the_tools_get_a_warning(write, caplog, text, warning):
    load_config(write(text))
    assert any(warning in record.message for record in caplog.records if record.levelno == logging.WARNING)


def test_completion_labels_a_rows_completion_or_else_its_whole_chat(tmp_path):
    pair = {"prompt": [user("Hi")], "completion": [assistant("Yes")]}
    labels = [
        replies_of(load_data(write_rows(tmp_path / f"{index}.jsonl", [row]), train_on=train_on))
        for index, row in enumerate([pair, CHATS[0]])
        for train_on in ("completion", "replies", "all")
    ]
    assert labels[0] == labels[1] != labels[2] and labels[3] == labels[5] != labels[4]


def test_a_trl_file_trains_the_weights_that_trl_trains(write, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = save_model(tmp_path / "model", tokenizer=chat_tokenizer())
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    arguments |= {"warmup_steps": 0.4, "num_train_epochs": 4, "weight_decay": 2, "adam_epsilon": 1e-3, "bf16": False}
    source = {"model_name_or_path": str(model), "dataset_name": str(write_rows(tmp_path / "rows.jsonl", CHATS))}
    result = meshtune.train(write(yaml.safe_dump(source | arguments)))
    settings = SFTConfig(output_dir=str(tmp_path / "theirs"), use_cpu=True, loss_type="nll", **arguments)
    trainer = SFTTrainer(str(model), settings, train_dataset=Dataset.from_list(CHATS))
    trainer.train()
    start, ours = load_file(model / "model.safetensors"), result.load_model().state_dict()
    for name, weight in trainer.model.named_parameters():
        assert (ours[name] - weight).norm() < 2e-3 * (weight - start[name]).norm(), name


@pytest.mark.parametrize(
    "text, rows, adapter",
    [
        (
            "base_model: model\ndatasets: [{path: rows.jsonl, type: alpaca}]\nmicro_batch_size: 2\nval_set_size: 0.25\n"
            f"evals_per_epoch: 2\nwarmup_steps: 2\nlr_scheduler: linear\nbf16: false\n{LORA}",
            [{"instruction": f"Order {n}.", "output": "Thank you."} for n in range(8)],
            (4, 12, {"q_proj", "v_proj"}),
        ),
        (
            "model_name_or_path: model\nstage: dpo\ndataset: rows\ndataset_dir: .\nper_device_train_batch_size: 2\n"
            "warmup_ratio: 0.3\nlora_target: k_proj, o_proj\n",
            PAIRS,
            (8, 16, {"k_proj", "o_proj"}),
        ),
    ],
    ids=["axolotl", "factory"],
)
def test_the_other_tools_files_train_their_adapter_at_the_trainers_rates(write, tmp_path, text, rows, adapter):
    save_model(tmp_path / "model", tokenizer=chat_tokenizer())
    write_rows(tmp_path / "rows.jsonl", rows)
    result = meshtune.train(write(text + "learning_rate: 0.01\nmax_steps: 4"))
    schedule = get_scheduler("linear", torch.optim.SGD([torch.zeros(1)], lr=0.01), 2, 4)
    rates = [line["lr"] for line in result.metrics if "lr" in line]
    assert rates == pytest.approx([0.01 * schedule.lr_lambdas[0](step) for step in range(4)])
    final = Path(result.output_dir) / "final"
    stored = json.loads((final / "adapter_config.json").read_text())
    trained = {name: tensor for name, tensor in load_file(final / "adapter_model.safetensors").items() if "_B" in name}
    assert (stored["r"], stored["lora_alpha"], {name.split(".")[-3] for name in trained}) == adapter
    assert all(tensor.any() for tensor in trained.values())
