"""The `quantization`, `fp8` and `qat` sections."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from meshtune.components.config.section import Section

EXACT_FP8_RECIPE = "rowwise_with_gw_hp"


class QuantizationConfig(Section):
    load_in_4bit: bool = True
    """Hold the frozen linear layers in 4 bits (QLoRA). Needs a `peft` section."""
    bnb_4bit_quant_type: Literal["nf4"] = "nf4"
    """NF4 is the only 4-bit format that meshtune trains with."""
    bnb_4bit_use_double_quant: bool = True
    """Round the scales to 8 bits too, as bitsandbytes does."""
    llm_int8_skip_modules: tuple[str, ...] = ()
    """The starts or ends of the names of modules to leave as they are. The output head always is."""
    experts: bool = True
    """Also quantize fused experts, which transformers' own `load_in_4bit` leaves out."""
    reference_in_4bit: bool = False
    """Hold the model that `method.reference` or `method.teacher` names in 4 bits."""


class Fp8Config(Section):
    enabled: bool = False
    """Run the matmuls of the blocks' linear layers in FP8. Needs torchao."""
    recipe_name: Literal["rowwise_with_gw_hp", "rowwise", "tensorwise"] = "rowwise_with_gw_hp"
    """Only the default shares no scale between tokens, so it runs in the place of the others, with a warning."""
    filter_fqns: tuple[str, ...] = ()
    """Layers with one of these in their name are left out."""
    emulate: bool = False
    """Round to FP8, but multiply in fp32, as a CPU always does. For a GPU that has no FP8."""


class QatConfig(Section):
    enabled: bool = False
    """Train the blocks' linear layers through the rounding that they will be served with. Needs torchao."""
    quantizer_type: Literal["int8_dynact_int4weight", "int4_weight_only"] = "int8_dynact_int4weight"
    """torchao's two quantizers. The first also rounds each token's activations to 8 bits."""
    groupsize: PositiveInt = 256
    """How many weights of a row share a scale. A layer whose rows it does not divide is left out."""
    fake_quant_after_n_steps: NonNegativeInt = 0
    """This many steps run without the rounding."""
