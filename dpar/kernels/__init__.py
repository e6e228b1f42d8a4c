"""CUDA kernels and their CPU twins. Most move many tensors to and from one flat buffer."""
