"""Losses of logits. Each returns a sum, so that it does not matter how a batch is split."""
