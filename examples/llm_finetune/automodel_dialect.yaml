# Written as for NeMo Automodel: SmolLM2 with LoRA on random tokens. It needs no GPU and no data, but the lora extra.
#   meshtune config --config examples/llm_finetune/automodel_dialect.yaml    shows the translation
#   meshtune train --config examples/llm_finetune/automodel_dialect.yaml
model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  use_liger_kernel: false
peft:
  _target_: nemo_automodel.components._peft.lora.PeftConfig
  target_modules: "*_proj"
dataset:
  _target_: nemo_automodel.components.datasets.llm.mock.build_unpacked_dataset
  num_sentences: 12
step_scheduler:
  global_batch_size: 4
  local_batch_size: 2
  max_steps: 3
distributed:
  _target_: nemo_automodel.components.distributed.fsdp2.FSDP2Manager
  dp_size: none
optimizer:
  _target_: torch.optim.Adam
  lr: 1e-4
checkpoint:
  checkpoint_dir: runs/automodel_dialect
