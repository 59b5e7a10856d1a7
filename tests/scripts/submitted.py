"""Says what it was given, and trains until $GATE exists. It saves once early, and then only when it must."""

import json
import os
import sys
import time
from pathlib import Path

import reknit

given = {
    "rank": int(os.environ["RANK"]),
    "args": sys.argv[1:],
    "odd": os.environ["ODD"],
    "text": Path(os.environ["REKNIT_INPUT_TEXT"]).read_text(),
    "has_secret": "REKNIT_TOKEN" in os.environ,
    "reknit": reknit.__file__,
    "agent": os.getppid(),
    "model_dir": os.environ.get("SM_MODEL_DIR"),
}
print("given", json.dumps(given))
state = {"steps": []}
if source := os.environ.get("REKNIT_INPUT_TRAIN"):
    state["data"] = reknit.Records(source, global_batch_size=2, format="text")
with reknit.Run(state, save_every="1h") as run:
    print(f"from {(first := run.step)}")
    try:
        for step in run.steps(10**9):
            if source:
                print("read", step, *(record.decode() for record in next(state["data"])))
            state["steps"].append(step)
            if step == 3:
                run.save()
            if step == first + 30:
                run._session._parts.saves.settle(fail_fast=False)  # The test may now take this host away.
                print(f"training in {os.getpid()} under {os.getppid()}")
                print(f"one of {os.environ['WORLD_SIZE']}")
            if step > first + 30 and os.path.exists(os.environ["GATE"]):
                run.stop()
            time.sleep(0.02)
    finally:
        print(f"left at {len(state['steps'])}")
assert state["steps"] == list(range(run.step))
print("finished")
