# Gemma 2 2B on HellaSwag, with LoRA. Needs the lora extra.
#   meshtune train --config gemma2_2b_hellaswag_lora
defaults:
  - gemma2_2b_hellaswag
  - peft: lora

optimizer:
  lr: 2e-4
