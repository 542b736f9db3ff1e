precision: ${oc.env:L2_PRECISION,fp32}
model:
  pretrained_model_name_or_path: ${oc.env:L2_SCRATCH}/model
dataset:
  path: ${oc.env:L2_SCRATCH}/rows.jsonl
step_scheduler:
  global_batch_size: 8
  local_batch_size: 2
  num_epochs: 2
optimizer:
  lr: 1e-3
  eps: 1e-3  # With the default, Adam would blow rounding in tiny gradients up to full-sized updates.
lr_scheduler:
  lr_warmup_steps: 2
dist_env:
  timeout_minutes: 3
