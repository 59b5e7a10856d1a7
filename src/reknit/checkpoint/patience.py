"""How long a writer or a reader waits for its peers."""

_SLOWEST_LINK = 1e6  # Bytes a second.


def patience(timeout: float, nbytes: int = 0) -> float:
    """A peer may need its retries for several requests in a row, and then has `nbytes` to move."""
    return 3 * timeout + nbytes / _SLOWEST_LINK
