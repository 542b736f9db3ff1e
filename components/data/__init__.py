"""From the user's files to tokens, global batches and micro-batches."""
