# ORPO on a laptop:  meshtune train --config smollm2_orpo_cpu dataset.path=my_pairs.jsonl
defaults:
  - smollm2_dpo_cpu

method:
  name: orpo
  beta: 0.1
optimizer:
  lr: 5e-5
