"""Everything that depends on the inside of megatron-fsdp 0.6.1: fixes, and a CPU adapter.

Only names inside that library are rebound; torch is left alone.
"""

import contextlib
import functools
import importlib
import logging
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshtune.components.errors import import_extra
from meshtune.components.parallel import shards


@functools.cache
def library(device_type: str) -> ModuleType:
    """The megatron_fsdp package, ready for this device."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It misses Transformer Engine and Apex, which it does not need.
        package = import_extra("megatron_fsdp", extra="megatron", needed_for="distributed.strategy=megatron_fsdp")
    # The library calls collectives that torch has since renamed, which is nothing that a user can act on.
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+_tensor` is deprecated", FutureWarning)
    # It prefetches blocks for a backward pass that may not reach them, and then waits for those itself.
    warnings.filterwarnings("ignore", "There are still pending all-gather tasks")
    buffers = _inner("param_and_grad_buffer")
    buffers.make_fsdp_dtensor = _with_local_shapes(buffers.make_fsdp_dtensor)
    buffers.ParamAndGradBuffer.update_main_grads = _without_cache(buffers.ParamAndGradBuffer.update_main_grads)
    if device_type == "cpu":
        for name in ("megatron_fsdp", "param_and_grad_buffer", "uneven_dtensor"):
            _inner(name).torch = _TorchWithoutCuda()
        buffers._coalescing_manager = lambda *_, **__: contextlib.nullcontext(_Stream())
        buffers.AllGatherPipeline.async_bucket_gather = _uncoalesced(buffers.AllGatherPipeline.async_bucket_gather)
        logging.getLogger("megatron_fsdp").setLevel(logging.ERROR)  # It would warn that the device is no GPU.
    return package


def adapt(wrapper: Any) -> None:
    """Call on the wrapped model."""
    # Scaling inside the collective needs an operation that gloo lacks.
    wrapper.ddp_config.gradient_reduce_div_fusion = wrapper.device.type == "cuda"
    # Its shards are uneven, so where one lies does not follow from the placement. This notes it on the DTensor.
    for parameter in wrapper.parameters():
        _inner("uneven_dtensor").update_uneven_dtensor_chunk_metadata(parameter)
    _gather_root_weights_first(wrapper)


def _gather_root_weights_first(wrapper: Any) -> None:
    """The library gathers a weight outside the blocks when the module that holds it is called, and some never are:
    peft's `ParameterDict`s, or a layer whose weight a fused kernel reads. Such a weight would be one update old.

    Its prefetching hides that only in part: nothing waits for it, and stage 3 starts it later from the second pass on.
    These weights stay gathered for the whole step anyway, so gathering them at its start costs no memory.
    """
    groups = wrapper.param_and_grad_buffer.parameter_groups
    weights = [weight for group in groups if group.fsdp_unit_id is None for weight in group.params]
    wrapper.module.register_forward_pre_hook(
        lambda *_: wrapper.all_gather_and_wait_parameters_ready(weights, prefetch=False), prepend=True
    )


def _inner(name: str) -> Any:
    return importlib.import_module(f"megatron_fsdp.{name}")


def _with_local_shapes(make_fsdp_dtensor: Callable[..., DTensor]) -> Callable[..., DTensor]:
    """The fix for "DTensor chunk metadata is invalid".

    The library shapes a flat shard as (-1, *param.shape[1:]), and checks an unsharded one against `param.numel()`.
    For a tensor-parallel weight both are global, so we build its DTensor from the local shape instead.

    Its other crash, a whole gradient for a sharded embedding, cannot happen: our layers compute on local shards, so
    every gradient has its parameter's placement.
    """

    @functools.wraps(make_fsdp_dtensor)
    def fixed(local_tensor: Tensor, param: Tensor, dist_index: Any, **options: Any) -> DTensor:
        if not isinstance(param, DTensor):
            # With an odd vocabulary, the ranks of a TP group shard their replicated weights at different points, and
            # the library's broadcasts between them abort. None is needed, since every rank loads its own values.
            options |= {"force_sync_tp_duplicated_param": False, "run_check": False}
            return make_fsdp_dtensor(local_tensor, param, dist_index, **options)
        mesh, placements = _inner("param_and_grad_buffer")._get_fsdp_tensor_spec(
            param, dist_index, options["is_sharded_param"], options["is_expert_param"]
        )
        # At stage 0 a frozen weight has no buffer, and the library hands over the weight itself.
        shard = shards.local(local_tensor).view(-1, *param._local_tensor.shape[1:])
        return DTensor.from_local(shard, mesh, placements, shape=param.shape, stride=param.stride())

    return fixed


def _without_cache(update_main_grads: Callable[[Any], None]) -> Callable[[Any], None]:
    """From the second step on, the library would repeat that mistake on the gradients that it has cached."""

    @functools.wraps(update_main_grads)
    def fixed(buffer: Any) -> None:
        buffer.dist_main_grad.clear()
        update_main_grads(buffer)

    return fixed


def _uncoalesced(gather: Callable[..., None]) -> Callable[..., None]:
    """Coalesced collectives corrupt the heap now and then: when two of gloo's threads finish together, both free the
    name of the last operation, unless it is short enough to be stored inline. With no manager, each gather is awaited.
    """

    @functools.wraps(gather)
    def awaited(pipeline: Any, *args: Any, **kwargs: Any) -> None:
        gather(pipeline, *args, **kwargs)
        for work, _ in pipeline.param_gather_event_map.values():
            work.wait()

    return awaited


class _Stream:
    """Work on the CPU is in order already, so there is nothing to wait for."""

    def wait_stream(self, _other: Any) -> None: ...

    def wait(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


class _TorchWithoutCuda:
    cuda = SimpleNamespace(
        Stream=_Stream,
        current_stream=_Stream,
        stream=contextlib.nullcontext,
        current_device=lambda: 0,
        synchronize=lambda: None,
        empty_cache=lambda: None,
    )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def tensor(*args: Any, **kwargs: Any) -> Tensor:
        tensor = torch.tensor(*args, **kwargs)
        vars(tensor)["cuda"] = tensor.detach
        return tensor
