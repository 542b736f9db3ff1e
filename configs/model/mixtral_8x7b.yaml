pretrained_model_name_or_path: mistralai/Mixtral-8x7B-v0.1
