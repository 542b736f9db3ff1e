# Mixtral 8x7B on HellaSwag. Weights, gradients and Adam's state take 747 GB, shared among the ranks.
#   meshtune slurm --config mixtral_8x7b_hellaswag slurm.nodes=2 slurm.gpus_per_node=8
defaults:
  - model: mixtral_8x7b
  - dataset: hellaswag
  - dataset@validation_dataset: hellaswag

validation_dataset:
  limit: 512
step_scheduler:
  global_batch_size: 64
  val_every_steps: 100
  ckpt_every_steps: 200
optimizer:
  lr: 1e-5
  weight_decay: 0
lr_scheduler:
  lr_warmup_steps: auto
distributed:
  activation_checkpointing: true
