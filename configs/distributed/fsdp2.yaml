# Weights, gradients and optimizer state are sharded over all ranks.
strategy: fsdp2
