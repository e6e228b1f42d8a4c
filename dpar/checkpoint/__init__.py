"""Checkpoints: the format, the atomic store, and resuming."""
