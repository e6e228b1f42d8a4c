"""Helpers that know nothing of ranks and keep no state. Both the core and the commands use them."""
