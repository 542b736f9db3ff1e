# Llama 3.1 8B on your own long chats or documents. Context parallelism spreads each sample over four ranks.
#   meshtune train --config examples/llm_finetune/long_context_cp.yaml --nproc-per-node 8 dataset.path=long.jsonl
model:
  pretrained_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dataset:
  path: ???
  max_length: 65536
step_scheduler:
  global_batch_size: 8
  ckpt_every_steps: 50
distributed:
  cp_size: 4
  activation_checkpointing: true
optimizer:
  lr: 1e-5
  weight_decay: 0
lr_scheduler:
  lr_warmup_steps: auto
