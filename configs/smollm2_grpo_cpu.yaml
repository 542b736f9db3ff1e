# Reinforcement learning on a laptop:  meshtune train --config smollm2_grpo_cpu dataset.path=my_prompts.jsonl
# Each row has a `prompt`, and an `answer` that ends with the right number.
defaults:
  - smollm2_cpu

method:
  name: grpo
  rewards: [final_number]
generation:
  max_new_tokens: 64
step_scheduler:
  global_batch_size: 4
optimizer:
  lr: 1e-5
lr_scheduler:
  lr_decay_style: constant
  lr_warmup_steps: 0
