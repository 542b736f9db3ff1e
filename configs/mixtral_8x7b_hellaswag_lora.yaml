# Mixtral 8x7B on HellaSwag, with LoRA on the attention layers. Needs the lora extra.
#   meshtune train --config mixtral_8x7b_hellaswag_lora --nproc-per-node 8
defaults:
  - mixtral_8x7b_hellaswag
  - peft: lora

optimizer:
  lr: 2e-4
peft:
  target_modules: [q_proj, k_proj, v_proj, o_proj]
