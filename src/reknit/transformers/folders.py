"""Reads the trainer's own checkpoints, the folders `checkpoint-N` in its `output_dir`."""

import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from reknit.errors import CheckpointError

_STATE_FILE = "trainer_state.json"  # The trainer writes it last.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_FINISHED_FILE = "reknit_finished.txt"

log = logging.getLogger("reknit")


def state_in(folder: str) -> dict[str, Any] | None:
    """Return the trainer's state in a folder, or None if the folder is missing or half written."""
    try:
        return dict(json.loads(Path(folder, _STATE_FILE).read_bytes()))
    except (FileNotFoundError, json.JSONDecodeError):
        return None


def note_finished(output_dir: str) -> None:
    """Mark the newest folder, which need not be that of the last step, as the end of a training."""
    if (folder := _newest_whole(output_dir)) and not _is_finished(folder):
        before = os.stat(folder)
        Path(folder, _FINISHED_FILE).write_text(_digest(folder))
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))  # The trainer rotates by this time.


def folder_to_resume(output_dir: str, asked: Any, *, may_guess: bool) -> str | None:
    """Return the whole folder that `resume_from_checkpoint` asks for, or that of an unfinished training."""
    if asked is False or (asked is None and not may_guess):
        return None
    if asked is None or asked is True:
        newest = _newest_whole(output_dir)
        return None if asked is None and newest and _is_finished(newest) else newest
    if state_in(asked := os.fspath(asked)):
        return str(asked)
    # `get_last_checkpoint` also names a folder that a kill has left half written.
    folders = _newest_first(os.path.dirname(os.path.normpath(asked)))
    return next(filter(state_in, folders), None) if folders[:1] == [os.path.normpath(asked)] else None


def load_folder(trainer: Any, folder: str) -> dict[str, Any]:
    """Load all that a folder has but the generators, and return the trainer's state in it."""
    if not (saved := state_in(folder)):
        raise CheckpointError(f"{folder} is not on every host. Copy it there, or use a shared output_dir.")
    if trainer.is_world_process_zero():
        log.warning(
            "The run has no checkpoint of its own, and goes on from %s. To begin anew, use another "
            "output_dir, or pass resume_from_checkpoint=False.",
            folder,
        )
    if trainer.is_deepspeed_enabled:
        from transformers.integrations.deepspeed import deepspeed_load_checkpoint

        is_whole = not hasattr(trainer.model, "peft_config")
        deepspeed_load_checkpoint(trainer.model_wrapped, folder, load_module_strict=is_whole)
    else:
        trainer._load_from_checkpoint(folder, trainer.model_wrapped if trainer.is_fsdp_enabled else None)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)
    vars(trainer.state).update({name: saved[name] for name in _PROGRESS if name in saved})
    for callback in trainer.callback_handler.callbacks:
        if isinstance(exported := saved.get("stateful_callbacks", {}).get(type(callback).__name__), dict):
            vars(callback).update(exported.get("attributes", {}))
    return saved


def _is_finished(folder: str) -> bool:
    saved, mark = state_in(folder) or {}, Path(folder, _FINISHED_FILE)
    is_last_step = 0 < saved.get("max_steps", 0) <= saved.get("global_step", 0)
    return is_last_step or (mark.exists() and mark.read_text() == _digest(folder))


def _digest(folder: str) -> str:
    """Return what tells a folder from the one that a later training writes over it."""
    return hashlib.sha256(Path(folder, _STATE_FILE).read_bytes()).hexdigest()


def _newest_whole(parent: str) -> str | None:
    return next(filter(state_in, _newest_first(parent)), None)


def _newest_first(parent: str) -> list[str]:
    names = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in Path(parent).glob("checkpoint-*"))
    return [os.path.join(parent, each[0]) for each in sorted(filter(None, names), key=lambda n: -int(n[1]))]
