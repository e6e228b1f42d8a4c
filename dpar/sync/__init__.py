"""Gradients: the reducer, its buckets and their transports."""
