"""The optimizer wrapper, sharding, and the check that the replicas are the same."""
