# Distilling a 360M model into a 135M one:  meshtune train --config smollm2_distill_cpu dataset.path=my_data.jsonl
defaults:
  - smollm2_cpu

method:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  kd_ratio: 0.5
