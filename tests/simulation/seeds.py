"""Runs a history for each of many seeds, and names the seed of one that fails."""

import os


def for_seeds(play, count, scale=1):
    """`SIMULATION_SEED` repeats one history. `SIMULATION_HISTORIES` times `scale` replaces `count`."""
    one = os.environ.get("SIMULATION_SEED")
    many = os.environ.get("SIMULATION_HISTORIES")
    for seed in [int(one)] if one else range(round(int(many) * scale) if many else count):
        try:
            play(seed)
        except Exception as error:
            error.add_note(f"Repeat this history with SIMULATION_SEED={seed}.")
            raise
