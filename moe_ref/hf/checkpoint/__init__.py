"""Reading and writing transformers checkpoints, quantised or not."""
