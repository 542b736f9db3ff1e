# Qwen3 8B on SQuAD. Weights, gradients and Adam's state take 131 GB, shared among the ranks.
#   meshtune train --config qwen3_8b_squad --nproc-per-node 8
defaults:
  - model: qwen3_8b
  - dataset: squad
  - dataset@validation_dataset: squad

validation_dataset:
  limit: 512
step_scheduler:
  global_batch_size: 64
  val_every_steps: 100
  ckpt_every_steps: 200
optimizer:
  lr: 1e-5
  weight_decay: 0
lr_scheduler:
  lr_warmup_steps: auto
