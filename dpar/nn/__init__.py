"""The PyTorch side: the optimizer wrapper, batch normalization and global_mean."""
