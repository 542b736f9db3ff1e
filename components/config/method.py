"""The `method` section. Its `name` chooses its other keys, and the file in methods/."""

from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from meshtune.components.config.generation import OF_A_REPLY, Names, check_names
from meshtune.components.config.section import Section
from meshtune.components.errors import suggest


class SftConfig(Section):
    """Supervised fine-tuning."""

    name: Literal["sft"] = "sft"
    pairs: ClassVar[bool] = False
    reference: ClassVar[None] = None


class DpoConfig(Section):
    """[Direct preference optimization](dpo.md)."""

    name: Literal["dpo"] = "dpo"
    pairs: ClassVar[bool] = True
    beta: PositiveFloat = 0.1
    """The higher it is, the closer the model stays to the reference."""
    loss: Literal["sigmoid", "ipo", "hinge", "robust"] = "sigmoid"
    """A pair's loss."""
    label_smoothing: float = Field(default=0, ge=0, lt=0.5)
    """The share of the pairs that are taken to be the wrong way round. For `sigmoid` and `robust`."""
    sft_weight: NonNegativeFloat = 0
    """Adds this many times the token mean of the chosen replies' cross-entropy."""
    reference: str | None = None
    """A hub id or a folder. Default: the model as the run starts."""

    @model_validator(mode="after")
    def _smoothing_has_an_effect(self) -> Self:
        if self.label_smoothing and self.loss not in ("sigmoid", "robust"):
            raise ValueError(f"loss: {self.loss} has no label_smoothing. Remove it, or use loss: sigmoid or robust")
        return self


class SimpoConfig(Section):
    """[Simple preference optimization](simpo-orpo.md)."""

    name: Literal["simpo"] = "simpo"
    pairs: ClassVar[bool] = True
    reference: ClassVar[None] = None
    beta: PositiveFloat = 2.0
    """A reply's reward is this many times its mean log-probability."""
    gamma: NonNegativeFloat = 0.5
    """The margin that the chosen reply's reward should lead by."""


class OrpoConfig(Section):
    """[Odds ratio preference optimization](simpo-orpo.md)."""

    name: Literal["orpo"] = "orpo"
    pairs: ClassVar[bool] = True
    reference: ClassVar[None] = None
    beta: PositiveFloat = 0.1
    """The weight of the odds ratio's loss, beside the chosen reply's cross-entropy."""


class KtoConfig(Section):
    """[Kahneman-Tversky optimization](kto.md)."""

    name: Literal["kto"] = "kto"
    pairs: ClassVar[bool] = False
    rating: ClassVar[str] = "label"
    beta: PositiveFloat = 0.1
    """The higher it is, the closer the model stays to the reference."""
    desirable_weight: PositiveFloat = 1
    """The weight of a good reply's loss."""
    undesirable_weight: PositiveFloat = 1
    """The weight of a bad reply's loss."""
    reference: str | None = None
    """A hub id or a folder. Default: the model as the run starts."""


class RewardConfig(Section):
    """[A reward model](reward-models.md)."""

    name: Literal["reward"] = "reward"
    pairs: ClassVar[bool] = True
    rating: ClassVar[str] = "margin"
    reference: ClassVar[None] = None


class DistillConfig(Section):
    """[Distillation](distillation.md)."""

    name: Literal["distill"] = "distill"
    pairs: ClassVar[bool] = False
    teacher: str = Field(min_length=1)
    """A hub id or a folder. It needs the model's tokenizer."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """How the teacher's and the student's distributions are compared at each label."""
    beta: float = Field(default=0.5, gt=0, lt=1)
    """For `jsd`: the teacher's share of the mixture."""
    temperature: PositiveFloat = 1
    """Both models' logits are divided by it."""
    kd_ratio: float = Field(default=1, ge=0, le=1)
    """The divergence's share of the loss. The rest is the labels' cross-entropy."""
    on_policy: bool = False
    """Whether the student samples the replies itself, to the data's prompts."""

    @property
    def reference(self) -> str:
        return self.teacher

    @model_validator(mode="after")
    def _beta_has_an_effect(self) -> Self:
        if self.beta != 0.5 and self.divergence != "jsd":
            raise ValueError(f"divergence: {self.divergence} has no beta. Remove it, or use divergence: jsd")
        return self


class GrpoConfig(Section):
    """[Group relative policy optimization](grpo.md)."""

    name: Literal["grpo"] = "grpo"
    pairs: ClassVar[bool] = False
    on_policy: ClassVar[bool] = True
    rewards: Names
    """Each is `exact_match`, `final_number`, `token_f1`, `valid_json`, `file.py:function`, or a reward model's folder
    or hub id."""
    reward_weights: tuple[float, ...] | None = None
    """One for each reward. Default: 1."""
    num_generations: int = Field(default=8, ge=2)
    """Rollouts for each prompt."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """`dapo` is a mean over all tokens, and `grpo` a mean of the rollouts' means. `dr_grpo` divides the sum by the
    most tokens that there could be."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What a reward is compared with: its group's mean, or that of the others in it (RLOO)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation an advantage is divided by."""
    beta: NonNegativeFloat = 0
    """The weight of the KL divergence from the reference. Above 0, the reference stays in memory."""
    reference: str | None = None
    """A hub id or a folder. Default: the model as the run starts."""
    num_iterations: PositiveInt = 1
    """Steps that are trained on each batch of rollouts."""
    epsilon: PositiveFloat = 0.2
    """The probability ratio is clipped this far below 1."""
    epsilon_high: PositiveFloat | None = None
    """The probability ratio is clipped this far above 1. Default: `epsilon`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives a whole rollout one ratio, as GSPO does."""
    mask_truncated_completions: bool = False
    """Leave rollouts that did not stop by themselves out of the loss."""

    @field_validator("rewards")
    @classmethod
    def _are_known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names:
            raise ValueError("is empty. Name one, such as exact_match")
        if "macro_f1" in names:
            raise ValueError("has macro_f1, which judges a whole dataset. For a single reply, use exact_match")
        return check_names(names, OF_A_REPLY)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"has {len(self.rewards)} rewards, so reward_weights needs as many numbers")
        if self.reference and not self.beta:
            raise ValueError("has a reference, which does nothing while beta is 0. Set beta, or remove it")
        return self


class CustomConfig(Section):
    """[A loss of your own](custom-loss.md)."""

    name: Literal["custom"] = "custom"
    loss: str
    """The function, as `file.py:name` or `package.module.name`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """More keyword arguments for it."""
    pairs: bool = False
    """Whether the rows are preference pairs."""
    reference: str | None = None
    """For a function with the parameter `reference`: a hub id or a folder. Default: the model as the run starts."""


MethodConfig = (
    SftConfig
    | DpoConfig
    | SimpoConfig
    | OrpoConfig
    | KtoConfig
    | RewardConfig
    | DistillConfig
    | GrpoConfig
    | CustomConfig
)


class RowKind(NamedTuple):
    """What a method needs of each row of the data."""

    pairs: bool = False
    """Whether it gives two samples: the chosen one, then the rejected one."""
    rating: str | None = None
    """The key of `dataset` that says how good its reply is: `label` or `margin`."""
    prompts: bool = False
    """Whether it gives only a prompt, which the model replies to."""
    keeps_cells: bool = False
    """Whether its cells are kept, for rewards or metrics."""

    @classmethod
    def of(cls, method: MethodConfig) -> Self:
        prompts = getattr(method, "on_policy", False)
        return cls(method.pairs, getattr(method, "rating", None), prompts, keeps_cells=prompts)

    @property
    def is_plain(self) -> bool:
        return not (self.pairs or self.rating or self.prompts)


PLAIN_ROWS = RowKind()


def reference_key(method: MethodConfig) -> str:
    """The key that names a second model."""
    return "method.teacher" if isinstance(method, DistillConfig) else "method.reference"


def method_section(keys: Any) -> Section:
    """`method: dpo` is short for `method: {name: dpo}`, and the default name is `sft`."""
    keys = {"name": keys or "sft"} if isinstance(keys, str | None) else keys
    if isinstance(keys, Section):
        return keys
    if not isinstance(keys, dict):
        raise ValueError(f"should be a section such as {{name: dpo}}, but got {keys!r:.200}")
    sections = {section.model_fields["name"].default: section for section in get_args(MethodConfig)}
    if not isinstance(name := keys.get("name", "sft"), str) or name not in sections:
        raise ValueError(f"method.name cannot be {name!r:.200}. {suggest(str(name), sections).rstrip('.')}")
    for key in [key for key in keys if key not in sections[name].model_fields]:
        if owners := " or ".join(other for other, section in sections.items() if key in section.model_fields):
            raise ValueError(f"{name} has no key method.{key}. Remove it, or set method.name to {owners}")
    return sections[name].model_validate(keys)
