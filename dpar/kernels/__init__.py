"""memcpy_gather and memcpy_scatter: many tensors to and from one flat buffer."""
