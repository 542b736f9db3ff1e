# Gemma 2 2B on HellaSwag. Weights, gradients and Adam's state take 42 GB, shared among the ranks.
#   meshtune train --config gemma2_2b_hellaswag --nproc-per-node 2
defaults:
  - model: gemma2_2b
  - dataset: hellaswag
  - dataset@validation_dataset: hellaswag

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
