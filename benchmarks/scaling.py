"""Ten times the bytes, and ten times the tensors."""

import os

import numpy as np

import reknit
from benchmarks.common import ROUNDS, Timings, scratch, verdict

CASES = {"bytes": [(100, 375_000), (100, 3_750_000)], "tensors": [(5_000, 256), (50_000, 256)]}

for label, sizes in CASES.items():
    timings, dice = Timings(), np.random.default_rng(0)
    states = [
        {f"layer{index}": dice.random(size, np.float32) for index in range(count)} for count, size in sizes
    ]
    with scratch() as folder:
        runs = [reknit.Checkpoints(folder / scale, keep=None) for scale in ("1x", "10x")]
        for step in range(1 + ROUNDS):
            for scale, checkpoints, state in zip(("1x", "10x"), runs, states, strict=True):
                for array in state.values():
                    array += 1
                for name in "manifests", "shards", "packs":
                    for path in folder.glob(f"{scale}/{name}/*"):
                        path.unlink()
                os.sync()
                with (timings if step else Timings()).of(f"save, {scale} the {label}"):
                    checkpoints.save(step, state)
                    checkpoints.wait()
                with timings.of(f"restore, {scale} the {label}"):
                    checkpoints.restore(state)
    timings.show()
    for action in "save", "restore":
        small, large = (timings.median(f"{action}, {scale} the {label}") for scale in ("1x", "10x"))
        verdict(f"time to {action} 10x the {label}", large / small, at_most=12)
