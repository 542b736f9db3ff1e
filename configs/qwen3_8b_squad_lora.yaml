# Qwen3 8B on SQuAD, with LoRA. Needs the lora extra.
#   meshtune train --config qwen3_8b_squad_lora
defaults:
  - qwen3_8b_squad
  - peft: lora

optimizer:
  lr: 2e-4
