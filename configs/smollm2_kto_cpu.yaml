# Learning from thumbs up and down on a laptop:  meshtune train --config smollm2_kto_cpu dataset.path=my_rated_rows.jsonl
defaults:
  - smollm2_dpo_cpu

method:
  name: kto
  beta: 0.1
optimizer:
  lr: 1e-5
