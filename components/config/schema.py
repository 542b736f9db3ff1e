"""Every config key, with its type, default and meaning."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig, with_inherited_keys
from meshtune.components.config.distributed import DistEnvConfig, DistributedConfig
from meshtune.components.config.generation import EvaluationConfig, GenerationConfig
from meshtune.components.config.method import MethodConfig, RowKind, SftConfig, method_section
from meshtune.components.config.quantization import Fp8Config, QatConfig, QuantizationConfig
from meshtune.components.config.section import ONE_IS_A_LIST, Section, seconds_of
from meshtune.components.config.slurm import SlurmConfig
from meshtune.components.config.trackers import MlflowConfig, TensorBoardConfig, WandbConfig

DEFAULT_OPTIMIZER = "torch.optim.AdamW"
# torch's own defaults. They are written out so that a resolved config shows them without the slow import.
WEIGHT_DECAYS = {"torch.optim.AdamW": 0.01, "torch.optim.Muon": 0.1, "torch.optim.Adam": 0.0, "torch.optim.SGD": 0.0}


def _regular_expression(pattern: str, example: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is no regular expression ({error}). Write {example}") from None
    return pattern


NamePattern = Annotated[
    str, AfterValidator(lambda text: _regular_expression(text, "a part of a name, such as embed_tokens"))
]


def _share_of(steps: int, share: float) -> int:
    """Rounded up, as transformers does. In decimals, because 0.07 * 100 is above 7 in binary."""
    return math.ceil(Fraction(str(share)) * steps)


class ModelConfig(Section):
    pretrained_model_name_or_path: str | None = None
    """A hub id or a folder, of a model or of a LoRA adapter. A run's folder stands for its `final/`."""
    base_model: str | None = None
    """For an adapter: where its base model is, if not where the adapter says."""
    revision: str | None = None
    """A branch, tag or commit of the hub model. A resumed run keeps the commit that it started from."""
    subfolder: str | None = None
    """Where the model lies inside that repository or folder."""
    config: dict[str, Any] | str | None = None
    """Start from random weights instead. Give the settings, as in `{model_type: llama, hidden_size: 64}`, or a hub id
    or path that has a config.json."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's own config, such as `attention_dropout: 0`. Nested settings are merged."""
    tokenizer: str | None = None
    """A hub id or a folder. Default: the model's own."""
    new_tokens: tuple[Annotated[str, Field(pattern=r"\S")], ...] = ()
    """Added to the tokenizer as special tokens. The embedding and the head grow as needed."""
    eos_token: str | None = None
    """The token that ends a sample and stops generation, in the place of the tokenizer's."""
    pad_token: str | None = None
    """The exported tokenizer's padding token. Training itself does not pad."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the model."""
    freeze: Annotated[tuple[NamePattern, ...] | None, ONE_IS_A_LIST] = None
    """Regular expressions, searched in the names of weights. Those that match are not trained, and neither are those
    that the data never reaches. The default freezes a vision tower, and `[]` trains it."""
    processor: dict[str, Any] | None = None
    """Changes to how the model's processor treats images, such as `max_pixels`. The export keeps them."""
    router_bias_rate: NonNegativeFloat = 0
    """Bias balancing: after each step, an expert's routing bias moves this far towards an even load. DeepSeek-V3 was
    trained with 0.001."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.pretrained_model_name_or_path is None and self.config is None:
            raise ValueError("needs pretrained_model_name_or_path, or config for random weights")
        if self.pretrained_model_name_or_path is not None and self.config is not None:
            raise ValueError(
                "has both pretrained_model_name_or_path and config (random weights); keep one. "
                "model.overrides changes a pretrained model's config, and model.tokenizer names a tokenizer"
            )
        if isinstance(self.config, dict) and "model_type" not in self.config:
            raise ValueError("config needs a model_type, such as llama")
        return self


def _seconds(duration: Any) -> Any:
    if not isinstance(duration, str) or re.fullmatch(r"[\d. ]+", duration):
        return duration
    if (seconds := seconds_of(duration)) is None:
        raise ValueError(f"cannot read '{duration}' as a duration. Use seconds, 90m, 4h or 04:00:00")
    return seconds


class StepSchedulerConfig(Section):
    global_batch_size: PositiveInt = 32
    """Samples per optimizer step. It counts pairs for a preference method, prompts for a method that samples, and
    packs when packing is on. An epoch's short last batch is trained as it is."""
    local_batch_size: PositiveInt | Literal["auto"] = "auto"
    """Samples or pairs per micro-batch. `auto` fills `token_budget`. Both keys change speed and memory, and never
    the result."""
    token_budget: PositiveInt | None = None
    """Tokens that one rank computes per micro-batch under `auto`. The default is 4096 on CUDA. On the CPU it is
    1024, and up to 128 more of a shared prefix."""
    num_epochs: Annotated[int | float, Field(gt=0)] | None = None
    """A fraction is rounded up to a whole step. Default: 1, or as many as `max_steps` takes."""
    max_steps: PositiveInt | None = None
    """The run ends at this step or after `num_epochs`, whichever comes first."""
    max_time: Annotated[PositiveFloat | None, BeforeValidator(_seconds)] = None
    """Stop after this long, counted from the start of set-up: seconds, `90m`, `4h` or `04:00:00`."""
    val_every_steps: PositiveInt | Literal["epoch"] | None = None
    """How often to validate. Validation also runs after the last step."""
    ckpt_every_steps: PositiveInt | Literal["epoch"] | None = None
    """How often to save a checkpoint. One is also saved at the end, at `max_time`, and on a signal to stop."""

    @model_validator(mode="before")
    @classmethod
    def _one_epoch_by_default(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("num_epochs") is None and keys.get("max_steps") is None:
            return {**keys, "num_epochs": 1}
        return keys

    @model_validator(mode="after")
    def _budget_needs_auto(self) -> Self:
        if self.token_budget is not None and self.local_batch_size != "auto":
            raise ValueError("token_budget needs local_batch_size: auto. Remove one of them")
        return self

    def total_steps(self, steps_per_epoch: int) -> int:
        limits = (self.max_steps, _share_of(steps_per_epoch, self.num_epochs or 0))
        return min(limit for limit in limits if limit)


class OptimizerConfig(Section):
    """Keys beyond these three go to the target as given."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(DEFAULT_OPTIMIZER, alias="_target_")
    """A `torch.optim.Optimizer`, or a function of `params` that returns one. A file's is named `file.py:name`.
    `torch.optim.Muon` updates the hidden matrices, and leaves the other weights to AdamW."""
    lr: NonNegativeFloat = 2e-5
    """The schedule's peak."""
    weight_decay: NonNegativeFloat | None = None
    """Default: the target's own, which is 0.01 for AdamW and 0.1 for Muon. Norms and biases decay too."""

    @model_validator(mode="before")
    @classmethod
    def _shows_the_weight_decay(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("weight_decay") is None:
            return {**keys, "weight_decay": WEIGHT_DECAYS.get(str(keys.get("_target_", DEFAULT_OPTIMIZER)))}
        return keys

    @property
    def arguments(self) -> dict[str, Any]:
        decay = (
            {} if self.weight_decay in (None, WEIGHT_DECAYS.get(self.target)) else {"weight_decay": self.weight_decay}
        )
        return {"lr": self.lr, **decay, **(self.model_extra or {})}

    def with_group(self, group: "ParamGroupConfig") -> Self:
        return self.model_validate(self.arguments | group.arguments | {"_target_": self.target})


class ParamGroupConfig(Section):
    """Any other argument of the optimizer, such as `betas`, can be set too."""

    model_config = ConfigDict(extra="allow")

    match: NamePattern
    """A regular expression, searched in the names of weights."""
    lr: NonNegativeFloat | None = None
    """The group's peak. Its rate follows the schedule in proportion. Default: `optimizer.lr`."""
    weight_decay: NonNegativeFloat | None = None
    """Default: `optimizer.weight_decay`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"match"}, exclude_none=True)


class LrSchedulerConfig(Section):
    lr_decay_style: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    """`wsd` is warm-up, stable, linear decay."""
    lr_warmup_steps: NonNegativeInt | Literal["auto"] = 0
    """`auto` is a tenth of the run, and at most 1000."""
    lr_warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """Instead, the warm-up's share of the schedule, rounded up to a whole step."""
    init_lr: NonNegativeFloat | None = None
    """The first step's rate, which reaches the peak after the warm-up. Default: step s has s / `lr_warmup_steps`."""
    lr_decay_steps: PositiveInt | None = None
    """The schedule's length, warm-up included. Default: the run's."""
    wsd_decay_steps: PositiveInt | None = None
    """The length of `wsd`'s closing linear decay. Default: a tenth of the schedule."""
    min_lr: NonNegativeFloat = 0
    """Where the decay ends."""

    @model_validator(mode="after")
    def _wsd_key_needs_wsd(self) -> Self:
        if self.wsd_decay_steps is not None and self.lr_decay_style != "wsd":
            raise ValueError("wsd_decay_steps needs lr_decay_style: wsd")
        return self

    @model_validator(mode="after")
    def _has_one_warm_up(self) -> Self:
        if self.lr_warmup_ratio and self.lr_warmup_steps:
            raise ValueError("has both lr_warmup_steps and lr_warmup_ratio. Set one of them to 0")
        return self

    def warmup_steps(self, total_steps: int) -> int:
        if self.lr_warmup_ratio:
            return _share_of(self.lr_decay_steps or total_steps, self.lr_warmup_ratio)
        return min(1000, total_steps // 10) if self.lr_warmup_steps == "auto" else self.lr_warmup_steps


class ClipGradNormConfig(Section):
    max_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to at most this norm. `null` turns clipping off."""


class CheckpointConfig(Section):
    enabled: bool = True
    """`false` saves no checkpoint, whatever `step_scheduler.ckpt_every_steps` says. `final/` is still written."""
    restore_from: str | None = None
    """A `checkpoints/step_N` folder, or a run's folder. Default: the newest checkpoint in `output_dir`."""
    keep_last: PositiveInt | None = 2
    """How many checkpoints to keep, or `null` for all. An older one is deleted only once the new one is complete."""
    keep_best: bool = False
    """Also save and keep the checkpoint with the best `evaluation.best_metric`, and write its model to `best/`."""


class PeftConfig(Section):
    dim: PositiveInt = 16
    """The adapters' rank."""
    alpha: PositiveInt | PositiveFloat = 32
    """An adapter's output is scaled by `alpha` / `dim`."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """The rate of [dropout](dropout.md) on an adapter's input. Above 0, shared prefixes are computed per sample."""
    target_modules: str | tuple[str, ...] | None = "all-linear"
    """The modules to adapt: a list of the ends of their names, or one regular expression for whole names, such as
    `.*_proj`. `null` takes peft's list for the model's family."""
    target_parameters: tuple[str, ...] = ()
    """The ends of the names of weights that are no layer, such as `experts.down_proj` or `router.weight`."""
    moe_rank_scaling: bool = False
    """Divide the rank of the experts' adapters by the number of experts that a token is sent to."""
    exclude_modules: tuple[str, ...] = ()
    """The ends of the names of modules that get no adapter."""
    modules_to_save: tuple[str, ...] = ()
    """The ends of the names of modules to train in full beside the adapters."""
    use_rslora: bool = False
    """Scale by `alpha` over the square root of `dim` instead."""
    use_dora: bool = False
    """Also train the length of each output's weights (DoRA). It is refused with tensor parallelism."""
    train_unseen_tokens: bool = True
    """Also train the rows of special tokens that the data has and the model was not trained on, such as a base
    model's chat markers."""

    @field_validator("target_modules")
    @classmethod
    def _one_name_is_a_list(cls, modules: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        if not isinstance(modules, str):
            return modules
        _regular_expression(modules, ".*_proj, or [q_proj, v_proj]")
        return tuple(modules.split(",")) if re.fullmatch(r"[\w,]+", modules) else modules

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.target_modules == () and not self.target_parameters:
            raise ValueError("target_modules is empty. Name some, or some target_parameters")
        return self

    def without_dropout(self) -> Self:
        return self.model_copy(update={"dropout": 0})


class CompileConfig(Section):
    enabled: bool = False
    """Compile each block with `torch.compile`, once for all lengths."""


class Config(Section):
    output_dir: str
    """Default: `runs/` and the config file's name."""
    overwrite: bool = Field(False, exclude=True)
    """Replace an earlier run in `output_dir`. Only the run's own files are deleted, and only once the new run has
    loaded. The key is left out of the saved config, so running that config deletes nothing."""
    seed: int = Field(42, ge=0, lt=2**32)
    """It decides the data's order, random weights and dropout."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` computes in bf16 and keeps weights, optimizer state and reductions in fp32. `auto`: bf16 on a GPU
    that has it."""
    model: ModelConfig
    method: Annotated[MethodConfig, BeforeValidator(method_section)] = SftConfig()
    dataset: DatasetConfig | Annotated[tuple[DatasetConfig, ...], Field(min_length=1)]
    """A list of datasets is a mix."""
    validation_dataset: DatasetConfig | tuple[DatasetConfig, ...] | None = None
    """It is read as `dataset` is, except for the keys that it sets. It is never shuffled or packed, and it takes no
    `weight` or `validation_share`."""
    evaluation: EvaluationConfig | None = None
    """Without this section, validation gives the loss alone, and does not run before the first step."""
    generation: GenerationConfig = GenerationConfig()
    step_scheduler: StepSchedulerConfig = StepSchedulerConfig()
    distributed: DistributedConfig = DistributedConfig()
    dist_env: DistEnvConfig = DistEnvConfig()
    optimizer: OptimizerConfig = OptimizerConfig.model_validate({})
    param_groups: tuple[ParamGroupConfig, ...] = ()
    """A list. A trained weight takes the settings of the first group that matches it."""
    lr_scheduler: LrSchedulerConfig = LrSchedulerConfig()
    clip_grad_norm: ClipGradNormConfig = ClipGradNormConfig()
    peft: PeftConfig | None = None
    """This section turns [LoRA](lora.md) on. Without it, the model's own weights are trained."""
    quantization: QuantizationConfig | None = None
    """Without this section, nothing is held in 4 bits, unless the model's own files are in NF4."""
    fp8: Fp8Config = Fp8Config()
    qat: QatConfig = QatConfig()
    packed_sequence: PackedSequenceConfig = PackedSequenceConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compile: CompileConfig = CompileConfig()
    wandb: WandbConfig | None = None
    """A tracker is on when its section is present, even if it is empty. That holds for `tensorboard` and `mlflow`
    too."""
    tensorboard: TensorBoardConfig | None = None
    mlflow: MlflowConfig | None = None
    slurm: SlurmConfig | None = None

    @property
    def datasets(self) -> tuple[DatasetConfig, ...]:
        return _as_tuple(self.dataset)

    @property
    def validation_datasets(self) -> tuple[DatasetConfig, ...]:
        return _as_tuple(self.validation_dataset or ())

    @property
    def has_validation_data(self) -> bool:
        return bool(self.validation_dataset or any(data.validation_share for data in self.datasets))

    @property
    def row_kind(self) -> RowKind:
        kind = RowKind.of(self.method)
        return kind._replace(keeps_cells=True) if self.evaluation and self.evaluation.of_replies else kind

    @property
    def generates(self) -> bool:
        return self.row_kind.keeps_cells

    @property
    def best_metric(self) -> str:
        return (self.evaluation or EvaluationConfig()).best_metric

    @field_validator("validation_dataset", mode="before")
    @classmethod
    def _is_read_as_the_training_data(cls, sections: Any, info: ValidationInfo) -> Any:
        # Here, while a key that was left out still differs from one that is null. A saved config has every value.
        def completed(keys: Any) -> Any:
            inherits = isinstance(keys, dict) and "dataset" in info.data
            return with_inherited_keys(keys, _as_tuple(info.data["dataset"])) if inherits else keys

        return list(map(completed, sections)) if isinstance(sections, list | tuple) else completed(sections)

    @field_validator("fp8", "qat", mode="before")
    @classmethod
    def _null_is_off(cls, section: Any) -> Any:
        return {} if section is None else section

    @model_validator(mode="after")
    def _roundings_suit_the_run(self) -> Self:
        if self.quantization and self.quantization.load_in_4bit and not self.peft:
            raise ValueError("quantization.load_in_4bit trains only adapters. Add peft=lora, or set it to false")
        if self.quantization and self.quantization.reference_in_4bit and not self.method.reference:
            raise ValueError("quantization.reference_in_4bit needs a method.reference or a method.teacher")
        if self.qat.enabled and (self.fp8.enabled or self.peft):
            raise ValueError(f"qat does not work with {'fp8' if self.fp8.enabled else 'peft'}. Turn one of them off")
        if self.qat.enabled and self.distributed.tp_size > 1:
            raise ValueError("qat takes its scales from whole rows. Use distributed.tp_size=1")
        return self

    @field_validator("output_dir")
    @classmethod
    def _names_a_folder(cls, path: str) -> str:
        if not path.strip():
            raise ValueError("is empty. Name a folder, such as runs/first")
        return path

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.checkpoint.keep_best and not self.checkpoint.enabled:
            raise ValueError("checkpoint.keep_best needs checkpoint.enabled: true")
        if self.peft and self.peft.use_dora and self.distributed.tp_size > 1:
            raise ValueError("peft.use_dora needs each weight's whole rows. Use distributed.tp_size=1, or plain LoRA")
        if self.peft and self.model.router_bias_rate:
            raise ValueError("model.router_bias_rate changes biases that an adapter cannot hold. Set it to 0 with peft")
        if self.packed_sequence.packed_sequence_size and not (kind := self.row_kind).is_plain:
            rows = "pairs" if kind.pairs else "prompts" if kind.prompts else "KTO's rows"
            raise ValueError(f"packed_sequence does not take {rows}, which run without padding anyway. Remove it")
        if self.evaluation and not self.has_validation_data:
            raise ValueError("evaluation needs a validation_dataset, or dataset.validation_share")
        if self.evaluation and self.evaluation.metrics and self.method.name == "reward":
            raise ValueError("evaluation.metrics are of text, and a reward model writes none. Remove them")
        if self.evaluation and "token_accuracy" in self.evaluation.metrics and self.row_kind.prompts:
            raise ValueError(
                "evaluation.metrics: token_accuracy needs the data's replies, which this method leaves out"
            )
        if self.generation.vllm and not self.generates:
            raise ValueError("generation.vllm has nothing to sample: it is for rollouts and for evaluation.metrics")
        if self.lr_scheduler.min_lr > self.optimizer.lr:
            raise ValueError(f"lr_scheduler.min_lr is above optimizer.lr. Use at most {self.optimizer.lr}")
        if not self.optimizer.lr and any(group.lr for group in self.param_groups):
            raise ValueError(
                "param_groups: a rate follows optimizer.lr in proportion, so that cannot be 0. "
                "model.freeze keeps weights as they are"
            )
        return self


def _as_tuple(datasets: DatasetConfig | tuple[DatasetConfig, ...]) -> tuple[DatasetConfig, ...]:
    return datasets if isinstance(datasets, tuple) else (datasets,)
