# SimPO on a laptop:  meshtune train --config smollm2_simpo_cpu dataset.path=my_pairs.jsonl
defaults:
  - smollm2_dpo_cpu

method:
  name: simpo
  beta: 2.0
optimizer:
  lr: 5e-6
