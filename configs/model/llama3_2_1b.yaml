# Gated: accept the licence on the hub, and log in with `hf auth login`.
pretrained_model_name_or_path: meta-llama/Llama-3.2-1B
