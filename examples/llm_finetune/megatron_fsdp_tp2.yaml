# Llama 3.2 1B on SQuAD, sharded by Megatron-FSDP, with each layer split over two ranks. Needs the megatron extra.
#   meshtune train --config examples/llm_finetune/megatron_fsdp_tp2.yaml --nproc-per-node 4
defaults:
  - llama3_2_1b_squad
  - distributed: megatron_fsdp

distributed:
  tp_size: 2
