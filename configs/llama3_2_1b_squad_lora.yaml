# Llama 3.2 1B on SQuAD, with LoRA. Needs the lora extra.
#   meshtune train --config llama3_2_1b_squad_lora
defaults:
  - llama3_2_1b_squad
  - peft: lora

optimizer:
  lr: 2e-4
