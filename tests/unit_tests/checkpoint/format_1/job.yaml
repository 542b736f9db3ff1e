# run/ is what a release with format version 1 wrote for this config with step_scheduler.max_steps=2. Never rewrite it.
output_dir: run
precision: fp32
model:
  config: {model_type: llama, vocab_size: 16, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2}
dataset: {path: rows.jsonl}
step_scheduler: {global_batch_size: 2, max_steps: 5}
optimizer: {lr: 1e-2, eps: 1e-3}
lr_scheduler: {lr_decay_steps: 5}
