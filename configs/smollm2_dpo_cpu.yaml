# Preference tuning on a laptop:  meshtune train --config smollm2_dpo_cpu dataset.path=my_pairs.jsonl
defaults:
  - model: smollm2_135m
  - dataset: own_file

method:
  name: dpo
  beta: 0.1
dataset:
  validation_share: 0.1
step_scheduler:
  global_batch_size: 16
optimizer:
  lr: 5e-5
lr_scheduler:
  lr_decay_style: linear
  lr_warmup_steps: auto
