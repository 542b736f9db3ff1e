import json
import math
import sys
from pathlib import Path

import pytest
import yaml

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.data.corpus import load_corpus
from meshtune.components.optim.optimizer import learning_rate
from tests import reference
from tests.tiny_models import write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer
from tests.unit_tests.config.local import HELLASWAG, SQUAD, save_model, save_splits, train_on
from tests.unit_tests.data.helpers import replies_of, texts_of, tokens_of

AT = "nemo_automodel.components"
DATASETS = f"{AT}.datasets.llm"
MEGATRON_FILES = Path(__file__).parents[1] / "data/megatron_files"
MODEL = (
    "model: {_target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path: a/b}\n"
)
MINIMAL = MODEL + f"dataset: {{_target_: {DATASETS}.squad.make_squad_dataset}}\n"
COMMON = f"""
{MODEL}
rng: {{_target_: {AT}.training.rng.StatefulRNG, seed: 7, ranked: true}}
step_scheduler: {{global_batch_size: 4, local_batch_size: 2, ckpt_every_steps: 30, val_every_steps: 5, max_steps: 60}}
dist_env: {{backend: nccl, timeout_minutes: 3}}
loss_fn: {{_target_: {AT}.loss.linear_ce.FusedLinearCrossEntropy}}
dataset: {{_target_: {DATASETS}.squad.make_squad_dataset, dataset_name: some/squad, split: train}}
validation_dataset:
  _target_: {DATASETS}.squad.make_squad_dataset
  dataset_name: some/squad
  split: validation
  limit_dataset_samples: 9
dataloader:
  _target_: torchdata.stateful_dataloader.StatefulDataLoader
  collate_fn: {AT}.datasets.utils.default_collater
  shuffle: false
optimizer: {{_target_: torch.optim.Adam, lr: 3.0e-3, betas: [0.8, 0.9], eps: "1e-3", weight_decay: 0}}
checkpoint: {{enabled: false, checkpoint_dir: saved/, model_save_format: safetensors}}
"""
OLDER = f"""{COMMON}
distributed: {{_target_: {AT}.distributed.fsdp2.FSDP2Manager, dp_size: none, dp_replicate_size: None, tp_size: 1}}
autopipeline: {{_target_: {AT}.distributed.pipelining.AutoPipeline, pp_schedule: Interleaved1F1B, layers_per_stage: 2}}
"""
NEWER = f"""{COMMON}
recipe: TrainFinetuneRecipeForNextTokenPrediction
distributed: {{strategy: fsdp2, dp_size: none, ep_size: 1, pipeline: {{pp_schedule: interleaved1f1b}}}}
skypilot: {{hf_token: "${{SOME_UNSET_TOKEN}}"}}
"""


@pytest.fixture
def load(tmp_path):
    def load(overrides="", text=OLDER):
        (tmp_path / "job.yaml").write_text(text)
        return load_config(tmp_path / "job.yaml", overrides.split())

    return load


def dataset(target, **keys):
    return MODEL + yaml.safe_dump({"dataset": {"_target_": f"{DATASETS}.{target}", **keys}})


def corpus(config, tokenizer):
    sections = config.datasets, config.validation_datasets, config.packed_sequence
    return load_corpus(*sections, tokenizer=tokenizer, vocab_size=1000, seed=config.seed)


def value_at(config, key):
    value = config.model_dump(mode="json")
    for part in key.split("."):
        value = value[part]
    return value


@pytest.mark.parametrize("text", [OLDER, NEWER], ids=["older", "newer"])
def test_both_dialects_keep_their_values(load, text):
    ours = """
    output_dir: saved/
    seed: 7
    model: {pretrained_model_name_or_path: a/b}
    dataset: &squad
      {path: some/squad, split: train, format: squad, max_length: 131072, shuffle: false,
       prompt: "Context: {context} Question: {question} Answer: "}
    validation_dataset: {<<: *squad, split: validation, limit: 9, shuffle: true}
    step_scheduler:
      {global_batch_size: 4, local_batch_size: 2, ckpt_every_steps: 30, val_every_steps: 5, max_steps: 60,
       num_epochs: 10}
    distributed: {pipeline: {pp_schedule: interleaved1f1b}}
    dist_env: {timeout_minutes: 3}
    optimizer: {_target_: torch.optim.Adam, lr: 0.003, betas: [0.8, 0.9], eps: 0.001, weight_decay: 0}
    lr_scheduler: {lr_decay_style: constant}
    checkpoint: {enabled: false, keep_last: null}
    """
    assert load(text=text) == load(text=ours)
    assert not any(name.startswith("nemo_automodel") for name in sys.modules)


def test_the_command_prints_yaml_that_is_ours_and_accounts_for_every_key(load, tmp_path, capsys, caplog):
    config = load()
    assert main(["config", "--config", str(tmp_path / "job.yaml")]) == 0
    printed, notes = capsys.readouterr().out, caplog.text
    kept = yaml.safe_load(printed)
    for section, keys in yaml.safe_load(OLDER).items():
        for key in keys.keys() - ({"_target_"} if section == "model" else set()):
            assert f"{section}.{key}" in notes or kept.get(section, {}).get(key, "lost") != "lost"
    caplog.clear()
    assert load(text=printed) == config and not caplog.text


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer: {_target_: torch.optim.Adam}\ndataset: {path: a}",
        "dataset: {_target_: my.rows, size: none, shuffle_seed: 1}",
        "dataset: {path: a}\nfp8: {enabled: true}\nquantization: {load_in_4bit: true}\npeft: {}",
        "dataset: {path: a}\nqat: {enabled: true}\ndistributed: {ep_size: 2}",
        "dataset: {path: a, prompt: 'nemo_automodel.{x} for $HOME'}\npeft: {}",
    ],
)
def test_our_own_configs_keep_our_defaults(load, keys, caplog):
    config = load(text="model: {pretrained_model_name_or_path: a/b}\n" + keys)
    assert (config.step_scheduler.num_epochs, config.lr_scheduler.lr_decay_style) == (1, "cosine")
    assert "Automodel" not in caplog.text


@pytest.mark.parametrize("stray", ["rng: {seed: 1}", "dataloader: {shuffle: false}", "parallelizer: {}"])
def test_a_stray_section_does_not_make_our_config_automodels(load, stray):
    with pytest.raises(UserError, match="unknown key"):
        load(text="model: {pretrained_model_name_or_path: a/b}\ndataset: {path: a}\n" + stray)


@pytest.mark.parametrize("text", [OLDER, NEWER], ids=["older", "newer"])
@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("--rng.seed 3", "seed", 3),
        ("seed=3", "seed", 3),
        ("--checkpoint.checkpoint_dir x", "output_dir", "x"),
        ("output_dir=x", "output_dir", "x"),
        ("--dataset.dataset_name x", "dataset.path", "x"),
        ("dataset.path=x.jsonl", "dataset.split", None),
        ("dataset.format=messages", "dataset.prompt", None),
        ("--dataset.split train[:5]", "dataset.limit", 5),
        ("--dataset.start_of_turn_token <s>", "dataset.system", "{context}"),
        ("--dataset.seq_length 99", "dataset.max_length", 99),
        ("--dataset.tokenizer.pretrained_model_name_or_path c/d", "model.tokenizer", "c/d"),
        ("--dataloader.collate_fn.pad_seq_len_divisible 8 --dataloader.shuffle True", "dataset.shuffle", True),
        ("--validation_dataset none", "validation_dataset", None),
        ("validation_dataset.limit=null", "validation_dataset.limit", None),
        (f"--distributed._target_ {AT}.distributed.ddp.DDPManager", "distributed.strategy", "ddp"),
        ("distributed.strategy=megatron_fsdp", "distributed.strategy", "megatron_fsdp"),
        ("--distributed.sequence_parallel", "distributed.sequence_parallel", True),
        ("--distributed.activation_checkpointing selective", "distributed.activation_checkpointing", True),
        ("--autopipeline.pp_schedule gpipe", "distributed.pipeline.pp_schedule", "gpipe"),
        ("--optimizer.betas (0.5,0.6)", "optimizer.betas", [0.5, 0.6]),
        ("--lr_scheduler.max_lr 0.1", "optimizer.lr", 0.1),
        ("clip_grad_norm.max_norm=null", "clip_grad_norm.max_norm", None),
        ("--model.torch_dtype torch.bfloat16", "precision", "bf16"),
        ("--model.torch_dtype float32 --distributed.mp_policy.param_dtype bfloat16", "precision", "bf16"),
        ("--model.torch_dtype bf16 precision=fp32", "precision", "fp32"),
        ("--model.num_hidden_layers 2", "model.overrides", {"num_hidden_layers": 2}),
        ("--compile.enabled true --compile.mode default", "compile.enabled", True),
        ("--fp8.enabled false --fp8.recipe_name tensorwise", "precision", "auto"),
        ("--wandb.name 007 --wandb.job_type a", "wandb.name", "007"),
        ("--slurm.nodes 2 --slurm.hf_token abc", "slurm.ntasks_per_node", 8),
        ("--peft.match_all_linear true", "peft.dim", 8),
        ("--peft.match_all_linear true", "peft.target_modules", "all-linear"),
        ("--peft.dim 4", "peft.target_modules", ".*_proj"),
        ("--peft.target_modules *_proj", "peft.target_modules", ".*_proj"),
        ('--peft.target_modules ["*.q_proj","v_proj"]', "peft.target_modules", ["q_proj", "v_proj"]),
        ('--peft.exclude_modules ["*.o_proj"]', "peft.exclude_modules", ["o_proj"]),
    ],
)
def test_overrides_work_in_either_spelling(load, text, overrides, key, expected):
    assert value_at(load(overrides, text), key) == expected


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("quantization.load_in_8bit=true", "quantization.load_in_8bit: meshtune has no 8-bit"),
        ("quantization.bnb_4bit_quant_type=fp4", "quantization.bnb_4bit_quant_type"),
        ("model.quantization_config.load_in_4bit=true", "model.quantization_config.bnb_4bit_quant_type"),
        ("model.quantization_config._target_=transformers.GPTQConfig", "no GPTQConfig"),
        ("qat.enabled=true qat.qat_config._target_=my.Quantizer", "qat.qat_config._target_"),
        ("model.mtp_loss_scaling_factor=0.1", "multi-token prediction"),
        ("peft.exclude_modules=*attn*", "peft.exclude_modules"),
        ("dataset.path=a.jsonl dataset.split=train[:5] dataset.shuffle_seed=1", "dataset.shuffle_seed"),
        ("parallelizer._target_=x", "parallelizer"),
        ("model.backend.fake_balanced_gate=true", "model.backend.fake_balanced_gate"),
        ("model._target_=nemo_automodel.NeMoAutoModelForSeq2SeqLM.from_pretrained", "model._target_"),
        ("model.torch_dtype=float16", "model.torch_dtype"),
        ("packed_sequence.split_across_pack=true", "packed_sequence.split_across_pack"),
        ("loss_fn._target_=my.Focal", "loss_fn._target_"),
        ("loss_fn.reduction=mean", "loss_fn.reduction"),
        ("dataloader.collate_fn=my.collate", "dataloader.collate_fn"),
        (f"dataset._target_={DATASETS}.xlam.make_xlam_dataset", "make_xlam_dataset"),
        ("lr_scheduler.wd_incr_style=linear", "lr_scheduler.wd_incr_style"),
        ("recipe=KnowledgeDistillationRecipeForNextTokenPrediction", "recipe"),
        ("rng=3", "rng: should be a section"),
    ],
)
def test_what_we_lack_is_refused_by_name(load, overrides, named):
    with pytest.raises(UserError) as error:
        load(overrides)
    assert named in str(error.value)


@pytest.mark.parametrize(
    "section",
    [*yaml.safe_load(OLDER), "peft", "lr_scheduler", "model.backend", "compile", "distributed.moe", "quantization"],
)
def test_no_section_swallows_an_unknown_key(load, section):
    with pytest.raises(UserError, match=f"{section}.oddity"):
        load(f"{section}.oddity=1")


def test_the_schedule_is_automodels(load):
    config = load("lr_scheduler.lr_decay_style=cosine")
    rates = [learning_rate(config.lr_scheduler, config.optimizer.lr, step, 60) for step in range(1, 61)]
    warm_up = [3e-4 + 2.7e-3 * done / 6 for done in range(6)]
    decay = [3e-5 + 2.97e-3 * (1 + math.cos(math.pi * done / 54)) / 2 for done in range(54)]
    assert rates == pytest.approx(warm_up + decay)


def test_a_repeated_key_and_the_environment_are_read_as_automodel_does(load, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    text = MINIMAL + "seed: 1\nseed: ${SOME_UNSET_SEED,5}\ncheckpoint: {checkpoint_dir: $DATA/out}"
    assert (load(text=text).seed, load(text=text).output_dir) == (5, "/data/out")


def test_from_config_gives_random_weights_unless_automodel_would_load_them(load):
    text = f"""
    dataset: {{_target_: {DATASETS}.mock.build_unpacked_dataset}}
    model:
      _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_config
      config: {{_target_: transformers.AutoConfig.from_pretrained, pretrained_model_name_or_path: a/b, n_layer: 2}}
    """
    assert (load(text=text).model.config, load(text=text).model.overrides) == ("a/b", {"n_layer": 2})
    for loads in ("model.load_base_model=true", "model.is_meta_device=true"):
        assert load(loads, text).model.pretrained_model_name_or_path == "a/b"
    assert load("model.is_meta_device=true checkpoint.load_base_model=false", text).model.config == "a/b"
    config = load(text=text.replace("AutoConfig.from_pretrained, pretrained_model_name_or_path: a/b", "GPT2Config"))
    assert config.model.config == {"model_type": "gpt2", "n_layer": 2}


def test_squad_has_automodels_wording(load, tmp_path):
    config = load(f"--dataset.dataset_name {write_rows(tmp_path / 'rows.jsonl', SQUAD[:1])}", MINIMAL)
    asked = "Context: Ann sang 0 songs. Question: Who sang? Answer: "
    plain, chat = plain_tokenizer(adds_bos=True), chat_tokenizer()
    assert texts_of(corpus(config, plain), plain) == [f"<|bos|>{asked}Ann<|eos|>"]
    assert replies_of(corpus(config, plain), plain)[0][0].lstrip() == "Ann<|eos|>"
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": "Ann"}]
    assert texts_of(corpus(config, chat), chat) == [chat.apply_chat_template(turns, tokenize=False)]


def test_hellaswag_has_automodels_tokens(load, tmp_path):
    rows = [{"ctx": "a small t", "endings": ["ea for now", "x"], "label": "0"}]  # One text would give " tea".
    config = load(text=dataset("hellaswag.HellaSwag", path_or_dataset=str(write_rows(tmp_path / "a.jsonl", rows))))
    tokenizer = chat_tokenizer(adds_bos=True)
    context, ending = tokenizer("a small t")["input_ids"], tokenizer("ea for now")["input_ids"][1:]
    assert context + ending != tokenizer("a small tea for now")["input_ids"]
    assert tokens_of(corpus(config, tokenizer)) == [(context + ending, [-100] * len(context) + ending)]


def test_mapped_columns_have_automodels_wording(load, tmp_path):
    files = [
        str(write_rows(tmp_path / name, [{"c": "Add.", "q": "1 2", "a": "three"}])) for name in ("a.json", "b.json")
    ]
    text = dataset("x.ColumnMappedTextInstructionDataset", path_or_dataset_id=files, split="train")
    mapping, tokenizer = '--dataset.column_mapping {"context":"c","question":"q","answer":"a"}', chat_tokenizer()
    assert texts_of(corpus(load(mapping, text), tokenizer)) == ["Add. 1 2 three<|eos|>"] * 2
    whole = load(f"{mapping} --dataset.answer_only_loss_mask false", text)
    assert replies_of(corpus(whole, tokenizer))[0] == ["Add. 1 2 three<|eos|>"]
    chat = texts_of(corpus(load(f"{mapping} --dataset.use_hf_chat_template true", text), tokenizer))[0]
    assert chat.startswith("<|im_start|>system\nAdd.<|im_end|>\n<|im_start|>user\n1 2<|im_end|>")


def test_a_chat_may_mask_its_history(load, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": turns}])
    config = load(text=dataset("chat_dataset.ChatDataset", path_or_dataset_id=str(path), mask_history=True))
    assert replies_of(corpus(config, chat_tokenizer())) == [["d<|im_end|>"]]


@pytest.mark.parametrize(
    ("target", "keys", "lengths"),
    [
        ("mock.build_unpacked_dataset", {"num_sentences": 3, "mean_len": 90, "std_len": 0}, [64] * 3),
        ("mock_packed.build_packed_dataset", {"num_blocks": 2}, [128] * 2),
        ("mock_iterable_dataset.MockIterableDataset", {"seq_len": 5}, [5] * 32),
    ],
)
def test_mock_data_has_the_asked_sizes(load, target, keys, lengths):
    samples = tokens_of(corpus(load("step_scheduler.max_steps=1", dataset(target, vocab_size=9, **keys)), None))
    assert [len(ids) for ids, _ in samples] == lengths
    assert {token for ids, _ in samples for token in ids} == set(range(9))


def test_a_megatron_blend_is_a_packed_mix_that_holds_out_its_validation_share(load):
    paths = [3, str(MEGATRON_FILES / "uint16"), "1", str(MEGATRON_FILES / "int32")]
    keys = {"_target_": f"{DATASETS}.megatron_dataset.MegatronPretraining", "paths": paths, "seq_length": 16}
    sections = {
        name: keys | {"split": "0.75, 0.25, 0.0", "splits_to_build": part}
        for name, part in (("dataset", "train"), ("validation_dataset", "validation"))
    }
    config = load(text=MODEL + yaml.safe_dump(sections) + "step_scheduler: {num_epochs: 1, max_steps: 50}")
    assert [(data.weight, data.validation_share, data.max_length) for data in config.datasets] == [
        (3, 0.25, 16),
        (1, 0.25, 16),
    ]
    assert (config.packed_sequence.packed_sequence_size, config.step_scheduler.total_steps(2)) == (16, 50)
    assert len(corpus(config, None).validation) == 2


@pytest.mark.parametrize(
    ("manager", "target", "rows", "ranks"),
    [
        ("fsdp2.FSDP2Manager", "hellaswag.HellaSwag, path_or_dataset", HELLASWAG, 1),
        ("megatron_fsdp.MegatronFSDPManager", "squad.make_squad_dataset, dataset_name", SQUAD, 2),
    ],
)
def test_a_file_trains_as_the_reference_does(tmp_path, manager, target, rows, ranks):
    text = OLDER.replace("fsdp2.FSDP2Manager", manager).replace("squad.make_squad_dataset, dataset_name", target)
    optimizer = {"optimizer": {"_target_": "torch.optim.AdamW", **reference.ADAM}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(yaml.safe_load(text) | optimizer))
    model, data = save_model(tmp_path / "model"), save_splits(tmp_path / "data", rows)
    overrides = f"""--model.pretrained_model_name_or_path {model} --dataset.{target.split()[-1]} {data}
        --validation_dataset none --step_scheduler.max_steps 2 --checkpoint.checkpoint_dir {tmp_path}/run""".split()
    arguments = tmp_path / "job.yaml", overrides
    train_on(ranks, *arguments)

    samples = tokens_of(corpus(load_config(*arguments), plain_tokenizer(adds_bos=True)))
    samples = [{"input_ids": ids, "labels": labels} for ids, labels in samples]
    expected = reference.train(reference.load(model), [samples[:4], samples[4:]])
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(expected.losses, rel=1e-5)


def test_groups_and_a_tokenizers_tokens_become_ours(load):
    text = dataset("squad.make_squad_dataset", tokenizer={"eos_token": "<e>"}) + (
        "optimizer: {_target_: torch.optim.AdamW, lr: 1,\n"
        "  param_group_overrides: [{pattern: router, lr_mult: 0.1}, {pattern: norm, wd_mult: 2}]}\n"
        "lr_scheduler: {max_lr: 0.5}\n"
    )
    config = load(text=text)
    groups = {group.match: group.arguments for group in config.param_groups}
    assert groups == {"router": {"lr": 0.05}, "norm": {"weight_decay": 0.02}} and config.model.eos_token == "<e>"


VLM = f"""
recipe: FinetuneRecipeForVLM
model:
  _target_: nemo_automodel.NeMoAutoModelForImageTextToText.from_pretrained
  pretrained_model_name_or_path: a/b
  text_config: {{use_cache: false}}
processor: {{_target_: transformers.AutoProcessor.from_pretrained, padding_side: right, max_pixels: 1024}}
dataset: {{_target_: {AT}.datasets.vlm.datasets.make_medpix_dataset, path_or_dataset: c/d, split: "train[:10]"}}
validation_dataset: {{_target_: {AT}.datasets.vlm.datasets.make_cord_v2_dataset, split: validation}}
dataloader: {{collate_fn: {{_target_: {AT}.datasets.vlm.collate_fns.default_collate_fn, max_length: 512}}}}
freeze_config: {{freeze_embeddings: true, freeze_vision_tower: true, freeze_language_model: false}}
"""


def test_a_file_for_images_names_its_columns_and_its_processors_settings(load):
    config = load("packed_sequence.pack_size=4096 packed_sequence.pretokenize=true", VLM)
    data, (validation,) = config.dataset, config.validation_datasets
    assert (data.path, data.image, data.prompt, data.completion) == ("c/d", "{image_id}", "{question}", "{answer}")
    assert (data.limit, data.max_length, config.packed_sequence.packed_sequence_size) == (10, 512, 4096)
    assert (validation.format, validation.image, validation.completion) == ("donut", "{image}", None)
    assert config.model.processor == {"max_pixels": 1024}


@pytest.mark.parametrize(
    "overrides, frozen",
    [
        ("", ("vision|visual|image_encoder",)),
        ("freeze_config.freeze_vision_tower=false", ()),
        ("freeze_config=null", ()),
        ("freeze_config.freeze_vision_tower=false freeze_config.freeze_language_model=true", ("language|text|llm",)),
        ('peft.exclude_modules=["*vision*","*mlp1*","*lm_head*"]', ("vision|visual|image_encoder|mlp1",)),
        (f"dataset._target_={AT}.datasets.vlm.datasets.make_tulu3_dataset", None),
        ("model.freeze=[mine]", ("mine",)),
    ],
)
def test_freeze_config_freezes_what_automodel_does(load, overrides, frozen):
    assert load(overrides, VLM).model.freeze == frozen


@pytest.mark.parametrize(
    "override",
    [
        "freeze_config.oddity=1",
        "dataloader.collate_fn.oddity=1",
        "model.text_config.mtp_num_hidden_layers=1",
        "packed_sequence.post_tokenize_hook_fn=my.hook",
        f"dataset._target_={AT}.datasets.audio.datasets.make_cv17_dataset",
    ],
)
def test_what_a_file_for_images_asks_beyond_them_is_refused(load, override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load(override, VLM)
