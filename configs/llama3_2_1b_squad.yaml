# Llama 3.2 1B on SQuAD. Weights, gradients and Adam's state take 20 GB.
#   meshtune train --config llama3_2_1b_squad
defaults:
  - model: llama3_2_1b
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
