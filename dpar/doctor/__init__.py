"""python -m dpar.doctor: gathers facts, judges them, and tries the kernels and back ends."""
