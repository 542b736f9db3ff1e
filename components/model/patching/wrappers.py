"""Running a stock module's own forward in another way: on other inputs and views of its weights, or compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshtune.components.model.forward_context import current_context, using_context

Change = Callable[[Tensor], Tensor]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of one object, such as a module's forward, for the time inside."""
    before = dict(vars(owner))
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update({name: before[name]} if name in before else {})


def around(
    module: nn.Module, hidden: Change | None = None, output: Change | None = None, others: Change | None = None
) -> None:
    """Change the hidden states on their way in, the other inputs that need gradients, and the main output."""
    # Not a closure, so that a copy of the module runs its own forward.
    run_inside(module, partial(_changing, hidden, output, others))


def _changing(
    hidden: Change | None, output: Change | None, others: Change | None, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
    tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
    main = "hidden_states" if "hidden_states" in tensors else tensors[0]
    for key in tensors:
        change = hidden if key == main else others if inputs[key].requires_grad else None
        if change is not None:
            inputs[key] = change(inputs[key])
    positional = [inputs.pop(index) for index in range(len(args))]
    result = forward(*positional, **inputs)
    if output is None:
        return result
    return output(result) if isinstance(result, Tensor) else (output(result[0]), *result[1:])


def viewing_parameters(module: nn.Module, views: dict[str, Change]) -> None:
    """During the module's forward, each named parameter is replaced by a differentiable view of it.

    Before and after, the module has its real parameters under their real names, for the sharder and the optimizer.
    """
    forward = module.forward
    slots = [
        (module.get_submodule(name.rpartition(".")[0])._parameters, name.rpartition(".")[2], view)
        for name, view in views.items()
    ]

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        originals = [parameters[name] for parameters, name, _ in slots]
        try:
            for parameters, name, view in slots:
                parameters[name] = view(parameters[name])  # type: ignore[assignment, arg-type]
            return forward(*args, **kwargs)
        finally:
            for (parameters, name, _), original in zip(slots, originals, strict=True):
                parameters[name] = original

    module.forward = wrapped


def looking_up_only(embedding: nn.Module, rows: range) -> None:
    """The embedding holds just those rows, and answers with zeros for the tokens of any other."""
    forward = embedding.forward

    def wrapped(input_ids: Tensor) -> Tensor:
        is_own = (input_ids >= rows.start) & (input_ids < rows.stop)
        return forward((input_ids - rows.start) * is_own) * is_own.unsqueeze(-1)

    embedding.forward = wrapped


def called_by(module: nn.Module, caller: Callable[..., Any]) -> None:
    """`caller` gets the module's forward before its inputs. It is never compiled."""
    module.forward = torch.compiler.disable(partial(caller, module.forward))


def run_inside(module: nn.Module, caller: Callable[..., Any]) -> None:
    """Like `called_by`, for a forward that is to stay compiled."""
    module.forward = partial(caller, module.forward)


def compile_forward(module: nn.Module) -> None:
    module.forward = torch.compile(module.forward, dynamic=True)


def checkpoint_forward(module: nn.Module) -> None:
    forward = module.forward

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        contexts = nullcontext(), using_context(current_context())  # The second is entered for the recomputation.
        return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)

    module.forward = wrapped
