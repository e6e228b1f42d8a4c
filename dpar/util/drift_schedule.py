"""When the ranks' replicas are compared, by a wrapped optimizer or by the train command."""


def is_drift_check_due(step: int, every: int) -> bool:
    """A fault in the program shows at once, so steps 1, 2, 4 and so on are checked too."""
    return every > 0 and (step % every == 0 or (step < every and step.bit_count() == 1))
