"""The truth: plain transformers in one process, fp32, each sample alone. It imports nothing from meshtune."""

from dataclasses import dataclass, field

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

GRADIENT_TOLERANCE = 1e-5
UPDATE_TOLERANCE = 2e-3
# With the default eps, Adam would blow rounding in tiny gradients up to full-sized updates.
ADAM = {"lr": 1e-3, "eps": 1e-3, "weight_decay": 0.1}


@dataclass
class Trace:
    """What some steps of training did."""

    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    routing: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    initial: dict = field(default_factory=dict)
    final: dict = field(default_factory=dict)
    rollouts: list = field(default_factory=list)
    held: dict = field(default_factory=dict)
    """The share of each weight that this rank held."""


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).train()


def load_classifier(folder, head=None):
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).train()
    model.config.pad_token_id = None  # So that it scores the last token.
    if head is not None:
        model.score.weight.data = head.clone()
    return model


def mean_loss(model, rows):
    total, count = 0, 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
        labels = torch.tensor(row["labels"][1:])
        total = total + torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def add_balance_gradients(model, rows):
    """transformers' own balance loss, on the router logits of every token of every row."""
    outputs = [model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False) for row in rows]
    by_layer = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
    experts, top_k = by_layer[0].shape[1], model.config.num_experts_per_tok
    balance = load_balancing_loss_func(by_layer, experts, top_k)
    (model.config.router_aux_loss_coef * balance).backward()
    busiest = max(logits.topk(top_k).indices.flatten().bincount().max().item() for logits in by_layer)
    return {"balance_loss": balance.item(), "max_expert_load": busiest / (len(by_layer[0]) * top_k / experts)}


def label_log_probs(model, row, temperature=1):
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1].double() / temperature
    labels = torch.tensor(row["labels"][1:])
    return logits.log_softmax(-1)[labels != -100].gather(1, labels[labels != -100, None])[:, 0]


def dpo_loss(model, pairs, frozen, beta=0.1, loss="sigmoid", label_smoothing=0, sft_weight=0):
    """The papers' formulas, a pair at a time, and TRL's metrics."""
    terms, chosen_tokens, by_pair = [], [], []
    for pair in pairs:
        ours = [label_log_probs(model, pair[side]) for side in ("chosen", "rejected")]
        with torch.no_grad():
            theirs = [label_log_probs(frozen, pair[side]) for side in ("chosen", "rejected")]
        good, bad = (a - b for a, b in zip(ours, theirs, strict=True))
        margin, eps = beta * (good.sum() - bad.sum()), label_smoothing
        right, wrong = torch.log(1 + torch.exp(-margin)), torch.log(1 + torch.exp(margin))
        by_name = {
            "sigmoid": (1 - eps) * right + eps * wrong,
            "robust": ((1 - eps) * right - eps * wrong) / (1 - 2 * eps),
            "hinge": torch.clamp(1 - margin, min=0),
            "ipo": (good.mean() - bad.mean() - 0.5 / beta) ** 2,
        }
        terms.append(by_name[loss])
        chosen_tokens.append(ours[0])
        values = beta * good.sum(), beta * bad.sum(), margin, margin > 0, ours[0].sum(), ours[1].sum()
        by_pair.append([value.item() for value in values])
    names = [*(f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies"))]
    metrics = dict(zip([*names, "logps/chosen", "logps/rejected"], torch.tensor(by_pair).mean(0).tolist(), strict=True))
    return torch.stack(terms).mean() - sft_weight * torch.cat(chosen_tokens).mean(), metrics


def simpo_or_orpo_loss(model, pairs, name):
    rows = []
    for pair in pairs:
        good, bad = (label_log_probs(model, pair[side]).mean() for side in ("chosen", "rejected"))
        beta = {"simpo": 2, "orpo": 0.1}[name]
        row = _of_rewards(beta * good, beta * bad) | {"logps/chosen": good, "logps/rejected": bad}
        if name == "simpo":
            row["loss"] = -torch.sigmoid(beta * good - beta * bad - 0.5).log()
        else:
            ratio = (good.exp() / (1 - good.exp())) / (bad.exp() / (1 - bad.exp()))
            row |= {"nll_loss": -good, "log_odds_chosen": ratio.log(), "log_odds_ratio": ratio.log().sigmoid().log()}
            row["loss"] = row["nll_loss"] - beta * row["log_odds_ratio"]
        rows.append(row)
    return _means(rows)


def reward_loss(model, pairs):
    rows = []
    for pair in pairs:
        good, bad = (reward_of(model, pair[side]["input_ids"]) for side in ("chosen", "rejected"))
        rows.append(_of_rewards(good, bad) | {"loss": torch.log1p(torch.exp(bad + pair.get("margin", 0) - good))})
    return _means(rows)


def reward_of(model, input_ids):
    return model(input_ids=torch.tensor([input_ids]), use_cache=False).logits[0, 0].double()


def _of_rewards(good, bad):
    names = "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"
    return dict(zip(names, (good, bad, good - bad, (good > bad).double()), strict=True))


def _means(rows):
    means = {key: sum(row[key] for row in rows) / len(rows) for key in rows[0]}
    return means.pop("loss"), {key: value.item() for key, value in means.items()}


def kto_loss(model, rows, frozen, beta=0.1, desirable_weight=1, undesirable_weight=1, max_length=None):
    def log_ratio(row):
        with torch.no_grad():
            theirs = label_log_probs(frozen, row).sum()
        return label_log_probs(model, row).sum() - theirs

    def reply_start(row):
        return next(place for place, label in enumerate(row["labels"]) if place and label != -100)

    mismatched = [
        {
            key: (row[key][: reply_start(row)] + other[key][reply_start(other) :])[:max_length]
            for key in ("input_ids", "labels")
        }
        for row, other in zip(rows, rows[-1:] + rows[:-1], strict=True)
    ]
    z = max(0, sum(log_ratio(row).item() for row in mismatched) / len(rows)) if len(rows) > 1 else 0
    loss, by_side = 0, {}
    for row in rows:
        h = log_ratio(row)
        if row["label"]:
            loss = loss + desirable_weight * (1 - torch.sigmoid(beta * (h - z)))
        else:
            loss = loss + undesirable_weight * (1 - torch.sigmoid(beta * (z - h)))
        side = "chosen" if row["label"] else "rejected"
        by_side.setdefault(f"rewards/{side}", []).append(beta * h.item())
        by_side.setdefault(f"logps/{side}", []).append(label_log_probs(model, row).sum().item())
    metrics = {"kl": z} | {key: sum(values) / len(values) for key, values in by_side.items()}
    if len(by_side) == 4:
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return loss / len(rows), metrics


def distill_loss(model, rows, teacher, divergence="forward_kl", beta=0.5, temperature=1, kd_ratio=1):
    """On probabilities in float64, over the tokens that both models have."""
    shared, total, count = min(model.config.vocab_size, teacher.config.vocab_size), 0, 0
    for row in rows:
        ids, labelled = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
        with torch.no_grad():
            theirs = teacher(input_ids=ids, use_cache=False).logits
        ours = model(input_ids=ids, use_cache=False).logits
        p, q = ((logits[0, :-1, :shared][labelled].double() / temperature).softmax(-1) for logits in (theirs, ours))
        m = beta * p + (1 - beta) * q
        by_name = {
            "forward_kl": p * (p / q).log(),
            "reverse_kl": q * (q / p).log(),
            "jsd": beta * p * (p / m).log() + (1 - beta) * q * (q / m).log(),
        }
        total, count = total + by_name[divergence].sum(), count + len(p)
    cross_entropy = mean_loss(model, rows)
    loss = (1 - kd_ratio) * cross_entropy + kd_ratio * temperature**2 * total / count
    return loss, {"cross_entropy": cross_entropy.item(), "divergence": total.item() / count}


def train(model, batches, max_norm=1.0, method=lambda model, rows: (mean_loss(model, rows), {}), optimizer=None):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = optimizer or torch.optim.AdamW(weights.values(), **ADAM)
    trace = Trace(initial={name: weight.detach().clone() for name, weight in weights.items()})
    for rows in batches:
        loss, metrics = method(model, rows)
        trace.metrics.append(metrics)
        rows = [sample for row in rows for sample in (row.values() if "chosen" in row else [row])]
        loss.backward()
        has_balance_loss = getattr(model.config, "output_router_logits", False)
        trace.routing.append(add_balance_gradients(model, rows) if has_balance_loss else {})
        trace.losses.append(loss.item())
        trace.gradients.append({name: weight.grad.clone() for name, weight in weights.items()})
        # In fp64, because the fp32 norm of a large tensor is itself off by more than the tolerance.
        norm = torch.cat([weight.grad.flatten() for weight in weights.values()]).double().norm()
        torch.nn.utils.clip_grads_with_norm_(weights.values(), max_norm, norm.float())
        trace.norms.append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    trace.final = {name: weight.detach() for name, weight in weights.items()}
    return trace


def gradient_errors(found, expected):
    """max|g - g_ref| / max|g_ref|. A gradient that is zero in theory is measured against the model's largest."""
    assert found.keys() == expected.keys()
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    sizes = {name: gradient.abs().max().item() for name, gradient in expected.items()}
    return {
        name: (found[name] - expected[name]).abs().max().item() / (size if size > 1e-6 * largest else largest)
        for name, size in sizes.items()
    }


def update_error(found, expected):
    def distance(a, b):
        return torch.cat([(a[name] - b[name]).flatten() for name in b]).norm().item()

    return distance(found.final, expected.final) / distance(expected.initial, expected.final)


def assert_same_training(found, expected, case=""):
    assert len(found.losses) == len(expected.losses), case
    for step, gradients in enumerate(expected.gradients):
        where = f"{case}, step {step + 1}"
        assert abs(found.losses[step] / expected.losses[step] - 1) <= GRADIENT_TOLERANCE, f"{where}: loss"
        assert found.routing[step] == pytest.approx(expected.routing[step], rel=GRADIENT_TOLERANCE), where
        # Rewards are differences of log-probabilities of about -50, and are zero at first.
        assert found.metrics[step] == pytest.approx(expected.metrics[step], rel=GRADIENT_TOLERANCE, abs=1e-5), where
        errors = gradient_errors(found.gradients[step], gradients)
        wrong = {name: f"{error:.1e}" for name, error in errors.items() if not error <= GRADIENT_TOLERANCE}
        assert not wrong, f"{where}: {wrong}"
        assert abs(found.norms[step] / expected.norms[step] - 1) <= GRADIENT_TOLERANCE, f"{where}: norm"
    assert update_error(found, expected) <= UPDATE_TOLERANCE, f"{case}: weights"


def grpo_advantages(rollouts, scale_rewards="group", baseline="mean"):
    rewards, found = torch.tensor([row["reward"] for row in rollouts], dtype=torch.float64), []
    for index, row in enumerate(rollouts):
        members = [other for other, it in enumerate(rollouts) if it["group"] == row["group"]]
        compared = [other for other in members if baseline == "mean" or other != index]
        scales = {"group": rewards[members].std() + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}
        found.append(float((rewards[index] - rewards[compared].mean()) / scales[scale_rewards]))
    return found


class Grpo:
    """The papers' formulas on a run's rollouts. It notes the log-probabilities of those that it has not seen yet."""

    def __init__(self, frozen=None, temperature=1, max_new_tokens=None, **settings):
        self.frozen, self.temperature, self.max_new_tokens, self.settings = (
            frozen,
            temperature,
            max_new_tokens,
            settings,
        )
        self.steps, self.clipped, self.capped = 0, 0, 0

    def __call__(self, model, rollouts):
        setting = self.settings.get
        now = [label_log_probs(model, row, self.temperature) for row in rollouts]
        if self.steps % setting("num_iterations", 1) == 0:
            self.old = [scores.detach() for scores in now]
        self.steps += 1
        advantages = grpo_advantages(rollouts, setting("scale_rewards", "group"), setting("baseline", "mean"))
        low, high = 1 - setting("epsilon", 0.2), 1 + setting("epsilon_high", setting("epsilon", 0.2))
        losses = []
        for row, new, old, advantage in zip(rollouts, now, self.old, advantages, strict=True):
            if setting("mask_truncated_completions") and row["truncated"]:
                continue
            ratio = (new - old).exp()
            if setting("importance_sampling_level") == "sequence":
                ratio = ratio.prod() ** (1 / len(new)) * torch.ones_like(new)
            bounded = ratio.clamp(max=high) if advantage > 0 else ratio.clamp(min=low)
            self.clipped += int((bounded != ratio).sum()) * bool(advantage)
            losses.append(-bounded * advantage)
            if cap := setting("importance_cap"):
                weights = old.exp() / torch.tensor(row["sampler_log_probs"]).exp()
                self.capped += int((weights > cap).sum()) * bool(advantage)
                losses[-1] = losses[-1] * torch.where(weights > cap, cap, weights)
            if setting("beta"):
                with torch.no_grad():
                    theirs = label_log_probs(self.frozen, row, self.temperature)
                losses[-1] = losses[-1] + setting("beta") * ((theirs - new).exp() - (theirs - new) - 1)
        by_name = {
            "dapo": torch.cat(losses).mean(),
            "grpo": sum(terms.mean() for terms in losses) / len(rollouts),
            "dr_grpo": torch.cat(losses).sum() / (len(rollouts) * (self.max_new_tokens or 1)),
        }
        return by_name[setting("loss", "dapo")], {}
