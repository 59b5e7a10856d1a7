"""Works out how many snapshots a host's memory has room for. All sizes are bytes."""

_MOST_OF_MEMORY = 0.75
"""Of what is available. Training may yet need more than it has needed so far."""


def snapshots_that_fit(available: int, state: int, snapshot: int) -> int:
    """Return how many snapshots fit beside the copy of the host's `state` that a save makes."""
    return max(0, int((_MOST_OF_MEMORY * available - state) // snapshot))


def largest_state(available: int) -> int:
    """Return the size above which not even one snapshot fits, before training has taken any memory."""
    return int(_MOST_OF_MEMORY * available / 2)
