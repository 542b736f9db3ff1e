# A reward model on a laptop:  meshtune train --config smollm2_reward_cpu dataset.path=my_pairs.jsonl
defaults:
  - smollm2_cpu

method:
  name: reward
dataset:
  validation_share: 0.1
optimizer:
  lr: 1e-4
