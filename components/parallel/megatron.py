"""Megatron-FSDP as a sharder."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshtune.components.model.structure import blocks, retie, set_tensor, tied_names
from meshtune.components.parallel import megatron_compat, shards
from meshtune.components.parallel.sharder import Sharder


class MegatronSharder(Sharder):
    def wrap(self) -> nn.Module:
        library = megatron_compat.library(self.mesh.device.type)
        self._give_placeholders()
        is_hybrid = self.mesh.replicate_size > 1
        hybrid_group = self.mesh.gradient_group if is_hybrid else None
        self._wrapper: Any = library.fully_shard_model(
            self.model,
            device=self.mesh.device,
            device_mesh=self.mesh.devices,
            dp_shard_dim="shard",
            dp_outer_dim="replicate" if is_hybrid else None,
            tp_dim="tp",
            hybrid_fsdp_group=hybrid_group,
            # It takes any weight under a name like `experts` to be expert-parallel. Ours are sharded like the rest.
            expt_device_mesh=self.mesh.devices,
            hybrid_fsdp_expt_group=hybrid_group,
            fsdp_unit_modules=list(dict.fromkeys(type(block) for block in blocks(self.model.model).values())),
            zero_dp_strategy=self.mesh.zero_stage,
            mixed_precision_policy=library.MixedPrecisionPolicy(
                main_params_dtype=torch.float32, main_grads_dtype=torch.float32
            ),
            # With a sync after every micro-batch, stage 1 would count the earlier ones again.
            sync_model_each_microbatch=False,
            preproc_state_dict_for_dcp_ckpt=False,
        )
        megatron_compat.adapt(self._wrapper)
        return self._wrapper

    def before_micro_batch(self, is_last: bool) -> None:
        self._wrapper.is_last_microbatch = is_last

    def after_backward(self) -> None:
        self._wrapper.finish_grad_sync()
        super().after_backward()

    def after_evaluation(self) -> None:
        self._wrapper.synchronize_param_gather()

    def after_update(self) -> None:
        # `fully_shard_optimizer` would arrange this too, but it takes a hidden step that advances Adam's count.
        self._wrapper.install_optimized_model_weights()
        self._wrapper.zero_grad_buffer()
        self._wrapper.synchronize_param_gather()

    def _give_placeholders(self) -> None:
        """The library copies real parameters into its own sharded buffers, a block at a time.

        Each is given as one zero, repeated by its strides, so that the whole model never exists on this rank.
        """
        ties = tied_names(self.model)
        for name, parameter in list(self.model.named_parameters()):
            zeros = torch.zeros((), dtype=self.dtype, device=self.mesh.device).expand(shards.local(parameter).shape)
            data = zeros.contiguous() if self.mesh.zero_stage == 0 else zeros  # Stage 0 computes on what it is given.
            if isinstance(parameter, DTensor):
                placed = parameter.device_mesh, parameter.placements
                data = DTensor.from_local(data, *placed, shape=parameter.shape, stride=parameter.stride())
            set_tensor(self.model, name, nn.Parameter(data, parameter.requires_grad))
        retie(self.model, ties)
