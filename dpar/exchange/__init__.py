"""Averages tensors over the ranks in buckets: `Exchange.start(bucket)` gives a handle."""
