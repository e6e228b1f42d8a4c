"""What rank 0 shows of a run."""
