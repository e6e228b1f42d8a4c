"""python -m dpar.train: the config, the loop, reporting and the built-in models."""
