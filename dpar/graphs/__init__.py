"""Replaying a whole training step from a CUDA graph."""
