# Gated: accept the licence on the hub, and log in with `hf auth login`.
pretrained_model_name_or_path: meta-llama/Llama-3.1-8B
