# Two replicas, each sharded over half of the ranks. Set the size to the number of nodes.
strategy: fsdp2
dp_replicate_size: 2
