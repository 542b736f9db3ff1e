# A small chat model that a laptop can train:  meshtune train --config smollm2_cpu dataset.path=my_data.jsonl
defaults:
  - model: smollm2_135m
  - dataset: own_file
  - distributed: fsdp2

step_scheduler:
  global_batch_size: 16
optimizer:
  lr: 3e-4
lr_scheduler:
  lr_decay_style: linear
  lr_warmup_steps: 5
