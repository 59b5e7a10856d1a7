"""The peer's loop: it resumes from DCP's newest checkpoint, and saves asynchronously."""

import os
import shutil

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def steps_with_dcp(model, optimizer, directory, interval):
    def whole():
        return sorted(int(each.parent.name) for each in directory.glob("*/.metadata"))

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A group of its own, or the background's collectives would mix with training's.
    background, pending, first = torch.distributed.new_group(), None, max(whole(), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=directory / str(first))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(first, 10**9):
        yield step
        if (step + 1) % interval == 0:
            if pending:
                pending.result()
            for old in whole()[:-2] if os.environ["RANK"] == "0" else ():
                shutil.rmtree(directory / str(old))
            pending = dcp.async_save(
                state(), checkpoint_id=directory / str(step + 1), process_group=background
            )
