"""The `method` section. Its `name` chooses its other keys, and the file in methods/."""

from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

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
    """Of a good reply's loss."""
    undesirable_weight: PositiveFloat = 1
    """Of a bad reply's loss."""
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
    """Between the teacher's and the student's distribution of each label."""
    beta: float = Field(default=0.5, gt=0, lt=1)
    """For `jsd`: the teacher's share of the mixture."""
    temperature: PositiveFloat = 1
    """Both models' logits are divided by it."""
    kd_ratio: float = Field(default=1, ge=0, le=1)
    """The divergence's share of the loss. The rest is the labels' cross-entropy."""
    on_policy: bool = False
    """Only false: the replies are those of the data."""

    @property
    def reference(self) -> str:
        return self.teacher

    @field_validator("on_policy")
    @classmethod
    def _is_off_policy(cls, on_policy: bool) -> bool:
        if on_policy:
            raise ValueError("meshtune distils on the data's replies, and does not sample its own. Use false")
        return on_policy

    @model_validator(mode="after")
    def _beta_has_an_effect(self) -> Self:
        if self.beta != 0.5 and self.divergence != "jsd":
            raise ValueError(f"divergence: {self.divergence} has no beta. Remove it, or use divergence: jsd")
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
    SftConfig | DpoConfig | SimpoConfig | OrpoConfig | KtoConfig | RewardConfig | DistillConfig | CustomConfig
)


class RowKind(NamedTuple):
    """What a method needs of each row of the data."""

    pairs: bool = False
    """Whether it gives two samples: the chosen one, then the rejected one."""
    rating: str | None = None
    """The key of `dataset` that says how good its reply is: `label` or `margin`."""

    @classmethod
    def of(cls, method: MethodConfig) -> Self:
        return cls(method.pairs, getattr(method, "rating", None))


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
