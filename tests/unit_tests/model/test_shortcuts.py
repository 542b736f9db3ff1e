"""Each shortcut against the stock module that it stands in for."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from meshtune.components.model.patching import lora, rms_norm, rope, swiglu
from tests.tiny_models import tiny_config

FUNCTIONS = {lora: "_Lora", rms_norm: "_RmsNorm", rope: "_Rope", swiglu: "_SwiGlu"}


def stock_model(name):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(name), attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def run(model):
    """The logits and gradients, and the names of the backward functions that gave them."""
    logits = model(torch.arange(3, 20)[None]).logits
    nodes, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [logits, *torch.autograd.grad(logits.square().mean(), weights)], {node.name() for node in nodes}


def is_taken(shortcut, stock):
    """Taken or not, it has to leave the results alone, and other models of the same class too."""
    changed = copy.deepcopy(stock)
    for module in changed.modules():
        shortcut.fuse(module)
    (found, ours), (expected, theirs) = run(changed), run(stock)
    for tensor, wanted in zip(found, expected, strict=True):
        assert (tensor - wanted).abs().max() <= 1e-5 * wanted.abs().max()
    assert f"{FUNCTIONS[shortcut]}Backward" not in theirs
    return f"{FUNCTIONS[shortcut]}Backward" in ours


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("llama_biases", {rms_norm, rope, swiglu}),
        ("qwen3", {rms_norm, rope, swiglu}),
        ("gemma2", {rope}),  # Its norm adds one to the weight, and its MLP uses GELU.
        ("cohere", {swiglu}),  # Its RoPE pairs neighbouring features.
        ("gpt_neox", set()),  # Its RoPE turns a quarter of each head.
    ],
)
def test_a_shortcut_is_taken_only_where_it_is_exact(name, taken):
    model = stock_model(name)
    assert {shortcut for shortcut in FUNCTIONS if is_taken(shortcut, model)} == taken


@pytest.mark.parametrize(("options", "taken"), [({}, True), ({"use_rslora": True}, True), ({"use_dora": True}, False)])
def test_lora_layers(options, taken):
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(stock_model("llama_biases"), config)
    assert is_taken(lora, model) == taken
    assert is_taken(swiglu, model)


def test_an_mlp_with_a_clamp_that_a_miniature_never_reaches_keeps_it(monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    assert not is_taken(swiglu, stock_model("llama"))


def test_a_lora_layer_takes_an_input_without_rows():
    """As an expert does that no token is sent to."""
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 6)), peft.LoraConfig(r=2, target_modules=["0"]))
    layer, given = model.base_model.model[0], torch.empty(0, 4, requires_grad=True)
    lora.fuse(layer)
    output = layer(given)
    output.sum().backward()
    assert "forward" in vars(layer)
    assert (output.shape, given.grad.shape) == ((0, 6), (0, 4))
    assert not layer.lora_B["default"].weight.grad.any()
