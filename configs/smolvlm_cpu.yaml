# A small image model that a laptop can train:  meshtune train --config smolvlm_cpu dataset.path=my_data.jsonl
defaults:
  - dataset: own_file
  - distributed: fsdp2

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false # One tile of 64 tokens for each image, and not seventeen.
step_scheduler:
  global_batch_size: 8
optimizer:
  lr: 5e-5
lr_scheduler:
  lr_decay_style: linear
  lr_warmup_steps: 3
