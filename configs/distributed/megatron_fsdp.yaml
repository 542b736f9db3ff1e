# The megatron-fsdp library. Needs the megatron extra.
strategy: megatron_fsdp
zero_dp_strategy: 3
