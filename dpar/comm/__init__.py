"""Back ends, devices, and the check that all ranks make the same call."""
