"""Stock Hugging Face models: building, loading, and running them on flat micro-batches."""
