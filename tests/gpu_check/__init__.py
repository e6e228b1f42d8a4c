"""`make gpu-check` and `make gpu-kit`; see docs/gpu-check.md.

The driver imports only the standard library, because it runs before the kit is installed.
"""
