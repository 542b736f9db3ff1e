"""`meshtune verify`: a few steps of the user's own run, each beside the plain reference. It writes no files."""

import copy
import gc
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import transformers
from torch import Tensor

from meshtune.components.config.method import GrpoConfig
from meshtune.components.config.schema import Config, PeftConfig
from meshtune.components.config.targets import optimizer_class
from meshtune.components.data.sample import Sample
from meshtune.components.device.backends import own_backends
from meshtune.components.engine.batch import Batch, StepResult
from meshtune.components.engine.reference_scores import ReferenceScores
from meshtune.components.errors import UserError
from meshtune.components.launch.memory import total_memory
from meshtune.components.methods import Method
from meshtune.components.model.build import build_empty
from meshtune.components.model.lora import is_adapter_weight
from meshtune.components.model.settings import setting, with_depth, without_dropout
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import blocks
from meshtune.components.parallel.mesh import local_device
from meshtune.recipes.choices import with_dropout_off
from meshtune.recipes.plain_models import QUANTIZATION_TOLERANCE, plain_model
from meshtune.recipes.reference import Expected, PlainModel, PlainTeacher, Row
from meshtune.recipes.reference_dropout import PlainDropout
from meshtune.recipes.reference_optimizer import PlainOptimizers
from meshtune.recipes.reference_rounding import nudged, switch_qat
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)

FP32_TOLERANCE = 3e-4
UPDATE_TOLERANCE = 2e-3
# bf16's rounding depends on the model, so it is measured: the run may be off this many times as far as plain bf16.
BF16_MARGIN = 3
_BF16_STEP = torch.finfo(torch.bfloat16).eps
_TOO_LOOSE = 0.5
# Under FP8 and QAT it is measured too. This floor is for a model so small that the measure meets no rounding's edge.
_ONE_OTHER_ROUNDING = 2e-2
_WORST_SHOWN = 5
# The run's weights, gradients and Adam moments in fp32, the same again for the reference, and two gathered copies.
_BYTES_PER_PARAMETER = 40


@dataclass(frozen=True)
class Finding:
    what: str
    error: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        verdict = "ok" if self.passes else "DIFFERS"
        return f"  {verdict:<8}{self.error:.1e}  (limit {self.tolerance:.1e})  {self.what}"


@own_backends()
def verify(config: Config, steps: int = 3, layers: int | None = None, tolerance: float | None = None) -> bool:
    """Whether the run trains as one device does. All ranks call it, and rank 0 holds the reference and reports."""
    if config.generation.vllm:
        logger.info("The ranks sample for themselves in this check, so that vLLM's weights stay as they are.")
        config = config.model_copy(update={"generation": config.generation.model_copy(update={"vllm": None})})
    source = _comparable(ModelSource.open(config.model), layers)
    if (verdict := _verdict(config, source, steps, layers, tolerance)) is None:
        logger.warning("No reference can repeat what is not keyed, so the check starts again with all dropout off.")
        source, peft = with_dropout_off(source, config.peft)
        verdict = _verdict(config.model_copy(update={"peft": peft}), source, steps, layers, tolerance)
    return bool(verdict)


def _verdict(
    config: Config, source: ModelSource, steps: int, layers: int | None, tolerance: float | None
) -> bool | None:
    """None if the model draws something that is not keyed."""
    gc.collect()  # The hooks of an earlier try's model make cycles.
    trainer = Trainer(config, source)
    if draws := trainer.engine.own_draws:
        raise UserError(f"No reference can repeat the model's draws ({', '.join(draws)}), so it cannot be verified.")
    if trainer.reference_source:
        # A student is often its teacher's first layers. Cut to one depth, the two would be the same model.
        depth = layers and layers + (not trainer.method.uses_scores)
        trainer.reference_source = _comparable(trainer.reference_source, depth)
    trainer.load_initial_weights()
    batches = [trainer.batches[step] for step in range(1, min(steps, trainer.total_steps) + 1)]
    scored = [*batches, *map(trainer.method.also_scored, batches)]
    trainer.load_reference(scored)
    sharder = trainer.engine.sharder
    judge = _Judge(trainer, tolerance) if trainer.mesh.rank == 0 else None

    def gathered(names: Iterable[str], gradients: bool = False) -> dict[str, Tensor]:
        wholes = ((name, sharder.whole(name, gradient=gradients)) for name in names)
        return {name: whole for name, whole in wholes if judge}

    initial = gathered(sharder.everything)
    if judge:
        judge.check_initial_weights(initial)
        judge.load_reference(scored)
    del initial
    for step in range(1, len(batches) + 1):
        result = trainer.compute_gradients(step)
        if (dropout := trainer.engine.model.dropout) and any(trainer.mesh.max(len(dropout.unkeyed))):
            return None
        if result.num_label_tokens:
            gradients = gathered(sharder.trained_names, gradients=True)
            trainer.apply_gradients(step, result)
            weights = gathered([*sharder.trained_names, *trainer.engine.balanced_biases])
            if judge:
                judge.check_step(step, result, gradients, weights)
    (differs,) = trainer.mesh.max(judge is not None and not judge.conclude())
    return not differs


class _Judge:
    """The reference takes over the run's weights after each step, so a step is judged on its own work alone."""

    def __init__(self, trainer: Trainer, tolerance: float | None) -> None:
        self._trainer, self._tolerance = trainer, tolerance
        transformers.logging.set_verbosity_error()  # It would list the layers that a cut model leaves out.
        self._failures: list[Finding] = []
        source, peft, model = trainer.source, trainer.config.peft, trainer.engine.model
        source = source if model.dropout else replace(source, config=without_dropout(source.config))
        self._plain = self._plain_model(source, peft and peft.without_dropout())
        if model.dropout:
            names = list(blocks(model.model))
            self._plain.dropout = PlainDropout(self._plain.model, names, peft.dropout if peft else 0)
        frozen = {name for pattern in trainer.config.model.freeze or () for name in self._plain.matching(pattern)}
        self._names = [name for name in self._plain.trainable_names() if name not in frozen]
        # A weight that the run has wrongly untied is not among these. Its partner shows the fault.
        self._updated = [name for name in self._names if name in trainer.engine.sharder.trained_names]
        self._optimizers = self._plain_optimizers()
        self._steps_checked = 0

    def check_initial_weights(self, weights: dict[str, Tensor]) -> None:
        if self._trainer.source.weights is not None:
            # Adapters and a new head are drawn at random, and under bf16 the frozen weights are stored rounded.
            drawn = {*filter(is_adapter_weight, () if self._trainer.source.adapter else weights), *self._plain.missing}
            loaded = {name: weight for name, weight in weights.items() if name not in drawn}
            errors = _errors(loaded, {name: self._plain.tensor(name).to(loaded[name].dtype) for name in loaded})
            self._report(
                "Loading", [Finding(f"initial value of {name}", errors[name], 0) for name in _worst(errors, 0, 1)]
            )
        self._adopt(weights)

    def load_reference(self, batches: list[list[Sample]]) -> None:
        """The plain side's reference model or teacher is a plain model too."""
        trainer, model = self._trainer, self._plain
        if named := trainer.reference_source:
            model = self._plain_model(named, None)
        elif trainer.method.uses_reference and not trainer.scores_ahead:
            model = copy.deepcopy(model)
        if isinstance(trainer.config.method, GrpoConfig):
            model.temperature = self._plain.temperature = trainer.config.generation.temperature
        self._teacher = None if trainer.method.uses_scores else model
        self._methods: dict[torch.dtype, Method] = {}
        for dtype in {torch.float32, trainer.dtype}:
            scores, score = ReferenceScores(), partial(_plain_scores, model, dtype)
            scores.compute(batches if trainer.scores_ahead else [], score)
            policy = partial(_plain_scores, self._plain, dtype)
            reference = scores if trainer.scores_ahead else score
            self._methods[dtype] = replace(trainer.method, reference=reference, policy=policy)

    def check_step(
        self, step: int, result: StepResult, gradients: dict[str, Tensor], weights: dict[str, Tensor]
    ) -> None:
        plain, trainer, names = self._plain, self._trainer, self._names
        if plain.dropout:
            plain.dropout.seed = trainer.config.seed, step
        switch_qat(plain.model, step > trainer.config.qat.fake_quant_after_n_steps)
        loss, terms, balance, expected = self._expected(step, torch.float32)
        norm = plain.norm(expected.values())

        loss_limit = norm_limit = limit = self._tolerance or FP32_TOLERANCE
        rounding = trainer.engine.rounding
        if self._tolerance is None and (rounding or trainer.dtype == torch.bfloat16):
            with nudged(plain.model, rounding.layers) if rounding else nullcontext():
                rounded_loss, _, _, rounded = self._expected(step, trainer.dtype)
            loss_limit = BF16_MARGIN * max(_relative(rounded_loss, loss, terms), _BF16_STEP)
            norm_limit = BF16_MARGIN * max(_relative(plain.norm(rounded.values()), norm), _BF16_STEP)
            limit = BF16_MARGIN * max(_errors(rounded, expected).values())
            if rounding:  # Two norms may agree by chance, but differ by no more than the gradients do.
                norm_limit = max(norm_limit, plain.norm(rounded[name] - expected[name] for name in names) / (norm or 1))
                limit = max(limit, _ONE_OTHER_ROUNDING)
            if limit > _TOO_LOOSE:
                cause, cure = ("FP8 or QAT", "without it") if rounding else ("bf16", "precision=fp32")
                logger.warning("%s rounds this model too much to judge single gradients. Also check %s.", cause, cure)
        # A weight that the run has frozen counts as having no gradient.
        errors = _errors({name: gradients.get(name, expected[name].new_zeros(())) for name in names}, expected)
        norms = f"gradient norm {result.grad_norm:.6f}, reference {norm:.6f}"
        findings = [
            *self._check_sampler(step),
            Finding(f"loss {result.loss:.6f}, reference {loss:.6f}", _relative(result.loss, loss, terms), loss_limit),
            *self._check_balance(result, balance, loss_limit),
            Finding(norms, _relative(result.grad_norm, norm), norm_limit),
            *(Finding(f"gradient of {name}", errors[name], limit) for name in _worst(errors, limit, 3)),
            *self._check_biases(step, weights),
            self._check_update(step, {name: gradients[name] for name in self._updated}, weights),
        ]
        self._report(f"Step {step}", findings)
        self._steps_checked += bool(norm or not trainer.rollouts)
        self._adopt(weights)

    def conclude(self) -> bool:
        if not self._steps_checked:
            lacks = "rollouts whose rewards differ" if self._trainer.rollouts else "a labelled token"
            raise UserError(f"None of the steps has {lacks}, so there is nothing to verify. Raise --steps.")
        if self._failures:
            print(f"FAIL: {self._trainer.mesh} does not train as one device does: {self._failures[0].what}.")
        else:
            print(f"PASS: {self._trainer.mesh} trains as the plain reference does.")
        return not self._failures

    def _plain_model(self, source: ModelSource, peft: PeftConfig | None) -> PlainModel:
        model, errors = plain_model(source, self._trainer.mesh.device, peft)
        if worst := _worst(errors, QUANTIZATION_TOLERANCE, 1):
            findings = [Finding(f"value of {name}", errors[name], QUANTIZATION_TOLERANCE) for name in worst]
            self._report(f"Quantization of '{source.name}'", findings)
        return model

    def _plain_optimizers(self) -> PlainOptimizers:
        trainer, settings = self._trainer, self._trainer.config.optimizer
        optimizers = PlainOptimizers(optimizer_class(settings), settings.lr, trainer.dtype)
        left = {name: self._plain.tensor(name) for name in self._updated}
        for pattern, own in [*((group.match, group.arguments) for group in trainer.config.param_groups), ("", {})]:
            matched = self._plain.matching(pattern)
            weights = {name: left.pop(name) for name in list(left) if name in matched}
            optimizers.add(weights, settings.arguments | own, trainer.engine.updates.matrices)
        return optimizers

    def _batch(self, step: int, dtype: torch.dtype) -> Batch:
        return self._methods[dtype](self._trainer.samples(step))

    def _expected(self, step: int, dtype: torch.dtype) -> Expected:
        batch = self._batch(step, dtype)
        loss = batch.loss
        formula = (lambda scores: loss(batch.samples, scores)["loss"] / batch.denominator) if loss else None
        teacher = PlainTeacher(self._teacher, *batch.divergence) if self._teacher and batch.divergence else None
        return self._plain.loss_and_gradients(_arrays(batch.samples), self._names, formula, dtype, teacher)

    def _check_sampler(self, step: int) -> list[Finding]:
        """That the rollouts were drawn from these weights."""
        trainer, plain = self._trainer, copy.copy(self._plain)
        if not trainer.rollouts or trainer.rollouts.step != step:
            return []
        plain.temperature, samples = trainer.config.generation.temperature, trainer.rollouts.samples
        found = torch.tensor([value for line in trainer.rollouts.lines for value in line["sampler_log_probs"]])
        expected, limit = {"": torch.cat(_plain_scores(plain, torch.float32, samples))}, FP32_TOLERANCE
        if trainer.dtype == torch.bfloat16:
            limit = BF16_MARGIN * _errors({"": torch.cat(_plain_scores(plain, trainer.dtype, samples))}, expected)[""]
        return [
            Finding("the sampler's log-probabilities", _errors({"": found}, expected)[""], self._tolerance or limit)
        ]

    @staticmethod
    def _check_balance(result: StepResult, expected: float | None, limit: float) -> list[Finding]:
        if expected is None:
            return []
        found = result.metrics.get("balance_loss", 0.0)
        return [Finding(f"balance loss {found:.6f}, reference {expected:.6f}", _relative(found, expected), limit)]

    def _check_biases(self, step: int, weights: dict[str, Tensor]) -> list[Finding]:
        trainer = self._trainer
        if not (rate := trainer.config.model.router_bias_rate):
            return []
        expected = self._plain.balanced_biases(_arrays(self._batch(step, torch.float32).samples), rate)
        wrong = torch.cat([((weights[name] - bias).abs() > rate / 2).flatten() for name, bias in expected.items()])
        # Rounding changes a few of the routers' choices, which decides for an expert whose load is close to the mean.
        limit = 0.02 if trainer.dtype == torch.float32 and not trainer.source.rounding else 0.2
        return [Finding("share of the routing biases that moved otherwise", wrong.float().mean().item(), limit)]

    @torch.no_grad()
    def _check_update(self, step: int, gradients: dict[str, Tensor], weights: dict[str, Tensor]) -> Finding:
        """Both optimizers get the run's gradients: Adam would blow rounding in tiny ones up to full-sized updates."""
        plain, trainer = self._plain, self._trainer
        before = {name: plain.tensor(name).clone() for name in gradients}
        plain.set_gradients(gradients, trainer.config.clip_grad_norm.max_norm)
        of_bf16 = self._optimizers.step(trainer.learning_rate(step))
        update = plain.norm(plain.tensor(name) - before[name] for name in before)
        distance = plain.norm(plain.tensor(name) - weights[name] for name in before)
        # An update can be so small that storing the new weights in fp32 changes it.
        rounding = torch.finfo(torch.float32).eps * plain.norm(before.values())
        size = update + rounding / UPDATE_TOLERANCE
        return Finding("weight update", distance / size, max(UPDATE_TOLERANCE, BF16_MARGIN * of_bf16 / size))

    @torch.no_grad()
    def _adopt(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._plain.tensor(name).copy_(weight)

    def _report(self, title: str, findings: list[Finding]) -> None:
        print(title, *findings, sep="\n", flush=True)
        self._failures += [finding for finding in findings if not finding.passes]


def _arrays(samples: Sequence[Sample]) -> list[Row]:
    return [Row(sample.input_ids, sample.labels, sample.images) for sample in samples]


def _plain_scores(model: PlainModel, dtype: torch.dtype, samples: Sequence[Sample]) -> list[Tensor]:
    return model.log_probs(_arrays(samples), dtype)


def _relative(found: float, expected: float, floor: float = 0) -> float:
    return abs(found - expected) / (max(abs(expected), floor) or 1)


@torch.no_grad()
def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """max|a - b| / max|b|. What is zero in theory, like a key bias's gradient, is set against the model's largest."""
    sizes = {name: tensor.float().abs().max().item() for name, tensor in expected.items()}
    largest = max(sizes.values()) or 1
    return {
        name: (found[name].float() - expected[name].float()).abs().max().nan_to_num(math.inf).item()
        / (size if size > 1e-6 * largest else largest)
        for name, size in sizes.items()
    }


def _worst(errors: dict[str, float], tolerance: float, at_least: int) -> list[str]:
    failing = sum(error > tolerance for error in errors.values())
    return sorted(errors, key=errors.__getitem__, reverse=True)[: max(at_least, min(failing, _WORST_SHOWN))]


def _comparable(source: ModelSource, layers: int | None) -> ModelSource:
    if not (full_depth := setting(source.config.get_text_config(), "num_hidden_layers")):
        if layers:
            raise UserError("--layers: this model is not one run of layers, so it cannot be cut. Leave the option out.")
        return source
    if (depth := layers or _depth_that_fits(source, full_depth)) >= full_depth:
        return source
    reason = "" if layers else ", because the reference has to fit one device. --layers chooses another depth"
    logger.warning("Checking the first %d of the model's %d layers%s.", depth, full_depth, reason)
    return replace(source, config=with_depth(source.config, depth))


def _depth_that_fits(source: ModelSource, full_depth: int) -> int:
    memory = total_memory(local_device()) / 2  # The other half is left for activations.
    for depth in (full_depth, 8, 4):
        cut = replace(source, config=with_depth(source.config, depth)) if depth < full_depth else source
        if build_empty(cut).num_parameters() * _BYTES_PER_PARAMETER < memory:
            return depth
    return 2
