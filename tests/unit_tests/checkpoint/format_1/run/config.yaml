# The resolved config of a meshtune run. Running it repeats the run.
output_dir: run
seed: 42
precision: fp32
model:
  pretrained_model_name_or_path: null
  config:
    model_type: llama
    vocab_size: 16
    hidden_size: 8
    intermediate_size: 8
    num_hidden_layers: 1
    num_attention_heads: 2
  overrides: {}
  tokenizer: null
  trust_remote_code: false
dataset:
  path: rows.jsonl
  name: null
  split: null
  format: auto
  system: null
  prompt: null
  completion: null
  text: null
  chat_template: null
  train_on: replies
  parse_special_tokens: null
  max_length: 2048
  limit: null
  skip_broken_rows: false
  shuffle: true
  weight: null
  validation_share: 0.0
validation_dataset: null
step_scheduler:
  global_batch_size: 2
  local_batch_size: auto
  token_budget: null
  num_epochs: null
  max_steps: 2
  max_time: null
  val_every_steps: null
  ckpt_every_steps: null
distributed:
  strategy: fsdp2
  zero_dp_strategy: 3
  dp_size: null
  dp_replicate_size: 1
  tp_size: 1
  cp_size: 1
  pp_size: 1
  sequence_parallel: false
  use_hf_tp_plan: false
  tp_plan: null
  activation_checkpointing: false
  pipeline:
    pp_schedule: 1f1b
dist_env:
  timeout_minutes: 10.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  eps: 0.001
lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 0
  lr_decay_steps: 5
  wsd_decay_steps: null
  min_lr: 0.0
clip_grad_norm:
  max_norm: 1.0
peft: null
packed_sequence:
  packed_sequence_size: 0
checkpoint:
  enabled: true
  restore_from: null
  keep_last: 2
  keep_best: false
compile:
  enabled: false
wandb: null
tensorboard: null
mlflow: null
