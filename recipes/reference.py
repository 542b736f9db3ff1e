"""What `verify` compares with: plain transformers in one process, each sample alone and unpadded.

It shares no code with training. An import contract keeps it so.
"""

import copy
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from meshtune.recipes.reference_dropout import PlainDropout


class Row(NamedTuple):
    input_ids: Any
    labels: Any
    images: Any


class Expected(NamedTuple):
    loss: float
    loss_terms: float
    """The summed size of the labels' parts in the loss. Where they cancel, rounding still grows with it."""
    balance: float | None
    gradients: dict[str, Tensor]


class PlainModel:
    def __init__(
        self,
        auto_class: Any,
        config: PreTrainedConfig,
        weights: str | None,
        trust_remote_code: bool,
        device: torch.device,
    ) -> None:
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
        options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.missing: set[str] = set()
        """The weights that the files lack."""
        if weights is None:
            model = auto_class.from_config(copy.deepcopy(config), **options)
        else:
            model, report = auto_class.from_pretrained(
                weights, config=copy.deepcopy(config), output_loading_info=True, **options
            )
            self.missing = set(report["missing_keys"])
            if getattr(model, "is_loaded_in_4bit", False):
                model = model.dequantize()
            model.float()
            # Loading makes every weight trainable, also one that the model means to be fixed, such as a sine table.
            with torch.device("meta"):
                fresh = auto_class.from_config(copy.deepcopy(config), **options)
            for name, weight in fresh.named_parameters():
                model.get_parameter(name).requires_grad_(weight.requires_grad)
        self.model = model.to(device).train()
        self._is_classifier = hasattr(model, "score")
        if self._is_classifier:
            model.config.get_text_config().pad_token_id = None  # It then scores the last token, whichever that is.
        self._device = device
        self.temperature = 1.0
        """The labels' log-probabilities are those of the logits divided by it."""
        self.dropout: PlainDropout | None = None
        self.processed: Callable[[Any, Any], dict[str, Any]] | None = None
        """From a row's tokens and images to what the model's processor makes of those."""
        self._paths: dict[str, str] = {}

    @torch.no_grad()
    def add_tokens(self, rows: range) -> None:
        """They start at the mean of the rows before them. A bias keeps the entries that it has."""
        stored = self.model.config.get_text_config().vocab_size
        if rows.stop > stored:
            self.model.resize_token_embeddings(rows.stop, mean_resizing=False)
        for layer in filter(None, (self.model.get_input_embeddings(), self.model.get_output_embeddings())):
            layer.weight[rows.start : rows.stop] = layer.weight[: rows.start].double().mean(0)
            if getattr(layer, "bias", None) is not None:
                layer.bias[stored:] = layer.bias[:stored].double().mean()

    def add_adapters(self, dim: int, alpha: float, dropout: float, modules_to_save: list[str], **others: Any) -> None:
        import peft

        endings = tuple(f".{ending}" for ending in (*modules_to_save, *["score"] * self._is_classifier))
        if others.pop("moe_rank_scaling", False):
            of_experts, chosen = r"experts\.\w+_proj", self.model.config.get_text_config().num_experts_per_tok
            others |= {"rank_pattern": {of_experts: dim // chosen}, "alpha_pattern": {of_experts: alpha}}
        saved = [path for path, _ in self.model.named_modules() if f".{path}".endswith(endings)]
        settings = peft.LoraConfig(
            r=dim, lora_alpha=alpha, lora_dropout=dropout, modules_to_save=saved or None, **others
        )
        with warnings.catch_warnings(action="ignore"):
            self.model = peft.get_peft_model(self.model, settings).get_base_model()
        self._note_paths()

    def load_adapter(self, folder: str, trains_on: bool, unties: bool) -> None:
        """One that does not train on is merged. `unties` says that it changes one of a tied embedding and head."""
        import peft

        settings = peft.LoraConfig.from_pretrained(folder)
        if "score" in (settings.modules_to_save or ()):
            self.missing = set()
        settings.task_type, settings.lora_dropout = None, 0
        fixed = [name for name, weight in self.model.named_parameters() if not weight.requires_grad]
        head = self.model.get_output_embeddings()
        with warnings.catch_warnings(action="ignore"):
            # On the CPU, because a GPU would round the merge in another way.
            options = {"config": settings, "is_trainable": True, "torch_device": "cpu"}
            adapted = peft.PeftModel.from_pretrained(self.model.cpu(), folder, **options)
            if unties and head is not None:
                head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
            self.model = adapted.get_base_model() if trains_on else adapted.merge_and_unload()
        for name, weight in self.model.to(self._device).named_parameters():
            if not trains_on or (name.startswith("score.") and "original_module" not in name):
                weight.requires_grad_(name not in fixed)
        self._note_paths()

    def _note_paths(self) -> None:
        for layer in list(self.model.modules()):
            # peft's tied token layers share one container, which `functional_call` would swap twice and not restore.
            if rows := layer._modules.get("trainable_tokens_delta"):
                layer.trainable_tokens_delta = torch.nn.ParameterDict(dict(rows.items()))
        self._paths = {self._name(path): path for path in self.model.state_dict()}

    def trainable_names(self) -> list[str]:
        return [self._name(path) for path, weight in self.model.named_parameters() if weight.requires_grad]

    def matching(self, pattern: str) -> set[str]:
        """The weights that have a name with the pattern in it. That of an adapted layer's weight counts as it was."""
        names = {weight: self._name(path) for path, weight in self.model.named_parameters()}
        return {
            names[weight]
            for path, weight in self.model.named_parameters(remove_duplicate=False)
            if re.search(pattern, self._name(path)) or re.search(pattern, self._name(path).replace(".base_layer", ""))
        }

    def tensor(self, name: str) -> Tensor:
        return self.model.get_parameter_or_buffer(self._paths.get(name, name))

    @staticmethod
    def _name(path: str) -> str:
        """peft trains a copy of a module in `modules_to_save`. It goes by the module's own name, as a table does."""
        path = path.replace("token_adapter.trainable_tokens_delta.default", "lora_token_rows")
        return path.replace(".modules_to_save.default", "").replace(".token_adapter.base_layer", "")

    @torch.no_grad()
    def log_probs(self, samples: Sequence[Row], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Of each sample's labels. A classifier gives its one score instead."""
        weights = self._weights(dtype)
        return [self._forward(weights, sample)[0].cpu() for sample in samples]

    @torch.no_grad()
    def logits(self, sample: Row, dtype: torch.dtype) -> Tensor:
        return self._forward(self._weights(dtype), sample)[1].logits

    def loss_and_gradients(
        self,
        samples: Sequence[Row],
        names: Iterable[str],
        formula: Callable[[list[Tensor]], Tensor] | None,
        dtype: torch.dtype = torch.float32,
        teacher: "PlainTeacher | None" = None,
    ) -> Expected:
        """`formula` takes all samples' scores. Without one, the loss is a mean over the labels."""
        weights = self._weights(dtype)
        trained = {name: weights[self._paths.get(name, name)].requires_grad_() for name in names}
        gradients = {name: torch.zeros_like(self.tensor(name)) for name in trained}
        if formula:
            # By the chain rule, so that only one sample's activations are held at a time.
            leaves = [scores.requires_grad_() for scores in self.log_probs(samples, dtype)]
            value = formula(leaves)
            factors: Sequence[Any] = torch.autograd.grad(value + 0 * leaves[0].sum(), leaves, materialize_grads=True)
        else:
            label_count = sum(int((labels[1:] != -100).sum()) for _, labels, _ in samples)
            factors = torch.full([len(samples)], -1 / label_count, dtype=torch.float64).unbind()

        balance, slopes = self._balance(self._forward(weights, one, index)[1] for index, one in enumerate(samples))
        total = size = 0.0
        for index, sample in enumerate(samples):
            log_probs, output = self._forward(weights, sample, index)
            terms = -teacher.terms(sample, log_probs, output.logits, dtype) if teacher else log_probs
            terms = factors[index].to(self._device) * terms
            loss, size = terms.sum(), size + terms.abs().sum().item()
            total += loss.item()
            if slopes:
                loss = loss + (torch.stack(output.router_logits) * slopes[index]).sum()
            found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
            for name, gradient in zip(trained, found, strict=True):
                gradients[name] += gradient
        return Expected(value.item() if formula else total, size, balance, gradients)

    def _weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        # Buffers stay in fp32, as they do when transformers loads a model in bf16.
        # peft would turn a weight that it adapts in place into a buffer for good, if it found a plain tensor there.
        named = self.model.named_parameters()
        return {name: torch.nn.Parameter(weight.detach().to(dtype), requires_grad=False) for name, weight in named}

    def _forward(self, weights: dict[str, Tensor], sample: Row, index: int | None = None) -> tuple[Tensor, Any]:
        """Dropout is on for a sample that has an `index` in the step's batch."""
        input_ids, labels = (torch.tensor(array, device=self._device) for array in sample[:2])
        inputs: dict[str, Any] = {"input_ids": input_ids[None], "use_cache": False}
        if self.processed and sample.images:
            dtype = next(iter(weights.values())).dtype
            for key, value in self.processed(sample.input_ids, sample.images).items():
                is_tensor = isinstance(value, Tensor)
                inputs[key] = (
                    value.to(self._device, dtype if value.is_floating_point() else None) if is_tensor else value
                )
        with ExitStack() as stack:
            if self.dropout:
                stack.enter_context(self.dropout.of_sample(index, len(input_ids)))
            if (is_hidden := inputs["input_ids"] != input_ids).any():  # An image's token in a reply is only embedded.
                look_up = lambda _, given: (given[0].where(~is_hidden, input_ids),)  # noqa: E731
                stack.enter_context(self.model.get_input_embeddings().register_forward_pre_hook(look_up))
            output = torch.func.functional_call(self.model, weights, kwargs=inputs)
        if self._is_classifier:
            return output.logits[0].double(), output
        # On the CPU, the fp32 softmax of a real vocabulary is off by 1e-5, which grows to 1e-3 in some gradients.
        logits = output.logits[0, :-1].double() / self.temperature
        losses = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")
        return -losses[labels[1:] != -100], output

    def _balance(self, outputs: Iterable[Any]) -> tuple[float | None, list[Tensor]]:
        """The model's own balance loss on all samples' router logits, and its weighted slope along each sample's."""
        config = self.model.config.get_text_config()
        weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        if not (weight and getattr(config, "output_router_logits", False)):
            return None, []
        with torch.no_grad():
            by_sample = [torch.stack(output.router_logits).float().requires_grad_() for output in outputs]
        by_layer = torch.cat([logits.flatten(1, -2) for logits in by_sample], dim=1)
        own_definition = sys.modules[type(self.model).__module__].load_balancing_loss_func
        balance = own_definition(by_layer.unbind(), by_layer.shape[-1], config.num_experts_per_tok)
        return balance.item(), list(torch.autograd.grad(weight * balance, by_sample))

    @torch.no_grad()
    def balanced_biases(self, samples: Sequence[Row], rate: float) -> dict[str, Tensor]:
        """The routing biases after a step on these samples."""
        biases = {
            name: bias for name, bias in self.model.named_buffers() if re.search("(correction|expert)_bias$", name)
        }
        chosen: dict[str, list[Tensor]] = {name: [] for name in biases}
        with ExitStack() as hooks:
            for path, module in self.model.named_modules():
                for name in biases if path.endswith(".experts") else ():
                    if name.startswith(path.removesuffix("experts")):
                        note = chosen[name].append
                        hooks.enter_context(
                            module.register_forward_pre_hook(lambda _, given, note=note: note(given[1]))
                        )
            weights = self._weights(torch.float32)
            for index, sample in enumerate(samples):
                self._forward(weights, sample, index)
        loads = {name: torch.cat(chosen[name]).flatten().bincount(minlength=biases[name].numel()) for name in biases}
        return {
            name: biases[name] + rate * (load.double().mean() - load).sign().float() for name, load in loads.items()
        }

    @staticmethod
    def norm(tensors: Iterable[Tensor]) -> float:
        return sum(torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2 for tensor in tensors) ** 0.5

    def set_gradients(self, gradients: dict[str, Tensor], max_norm: float | None) -> None:
        factor = 1.0 if max_norm is None else min(1.0, max_norm / (self.norm(gradients.values()) + 1e-6))
        for name, gradient in gradients.items():
            self.tensor(name).grad = gradient.mul_(factor)


class PlainTeacher(NamedTuple):
    model: PlainModel
    divergence: str
    beta: float
    temperature: float
    kd_ratio: float

    def terms(self, sample: Row, log_probs: Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """They add up to the summed loss of the student, whose `logits` and labels' `log_probs` these are."""
        both = self.model.logits(sample, dtype), logits
        labelled, tokens = torch.tensor(sample.labels[1:] != -100), min(one.shape[-1] for one in both)
        p, q = ((one[0, :-1, :tokens][labelled].double() / self.temperature).log_softmax(1) for one in both)
        if self.divergence == "jsd":
            mixture = (self.beta * p.exp() + (1 - self.beta) * q.exp()).log()
            parts = [(self.beta, p, mixture), (1 - self.beta, q, mixture)]
        else:
            parts = [(1, p, q) if self.divergence == "forward_kl" else (1, q, p)]
        terms = [(self.kd_ratio - 1) * log_probs]
        for share, one, other in parts:  # KL(one || other) is a cross-entropy less an entropy.
            weights = share * self.kd_ratio * self.temperature**2 * one.exp()
            terms += [-(weights * other).sum(1), (weights * one).sum(1)]
        return torch.cat(terms)
