"""Other tools' YAML, translated to ours. Start with `translate.py`. Nothing here imports those tools."""
