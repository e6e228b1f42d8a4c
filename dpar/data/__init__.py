"""The loader: the same global batches at any number of ranks."""
