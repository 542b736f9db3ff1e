# More pretraining for Llama 3.1 8B, from Megatron's .bin and .idx files in the model's own tokens, on four nodes.
# The job saves before its time limit, and goes back into the queue until it is finished.
#   meshtune slurm --config examples/llm_finetune/continued_pretraining_slurm.yaml dataset.path=corpus/text_document
defaults:
  - model: llama3_1_8b

dataset:
  path: ???
  format: megatron
  max_length: 8192
  validation_share: 0.001
packed_sequence:
  packed_sequence_size: 8192
step_scheduler:
  global_batch_size: 256 # packs, so 2 million tokens a step
  val_every_steps: 200
  ckpt_every_steps: 200
distributed:
  dp_replicate_size: 4 # one replica on each node
  activation_checkpointing: true
optimizer:
  lr: 2e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
lr_scheduler:
  lr_decay_style: wsd
  lr_warmup_steps: auto
slurm:
  nodes: 4 # whole ones, with all their CPUs and memory
  gpus_per_node: 8
  time: "04:00:00"
