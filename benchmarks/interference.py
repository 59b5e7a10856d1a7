"""All the training time that a save costs: the block, and the steps that its background work slows."""

import os
import statistics

import torch

from benchmarks import peers
from benchmarks.common import ROUNDS, Timings, gpt2_state, scratch

matrix = torch.rand(1024, 1024)


def train(steps):
    """It keeps every core busy."""
    for _ in range(steps):
        matrix @ matrix


timings = Timings()
with timings.of("calibration"):
    train(50)
steps = round(50 * 4 / timings.pop("calibration")[0])  # Four seconds, which outlast any save.
with scratch() as folder:
    tools = list(peers.set_up([peers.Reknit, peers.DcpAsync, peers.Safetensors], gpt2_state(), folder))
    for tool in tools * 2:
        tool.change()
        tool.save()
        tool.wait()
    for _ in range(ROUNDS):
        with timings.of("no save"):
            train(steps)
        for tool in tools:
            tool.change()
            tool.clear()
            os.sync()
            with timings.of(tool.name):
                tool.save()
                train(steps)
                tool.wait()

timings.show()
for tool in tools:
    lost = statistics.median(map(float.__sub__, timings[tool.name], timings["no save"]))
    print(f"training time lost to a save, {tool.name}: {lost:.2f} s")
