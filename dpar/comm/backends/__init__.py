"""Back ends: the few primitives on which the communicator is built."""
