"""Counts the faults that a test injects. One that finds nothing to hit, such as a dead agent, is left out."""

from collections import Counter

injected = Counter()


def count(kind):
    injected[kind] += 1
