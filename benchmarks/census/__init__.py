"""Every causal language model in the installed transformers, at a tiny size, through `verify` on five layouts."""
