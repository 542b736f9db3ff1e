"""Running a stock module's own forward on other inputs, outputs and views of its parameters."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Change = Callable[[Tensor], Tensor]


def around(
    module: nn.Module, hidden: Change | None = None, output: Change | None = None, others: Change | None = None
) -> None:
    """Change the hidden states on their way in, the other inputs that need gradients, and the main output."""
    forward = module.forward

    def wrapped(*args: Any, **kwargs: Any) -> Any:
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

    module.forward = wrapped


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
