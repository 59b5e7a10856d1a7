"""Reads the trainer's own checkpoints, the folders `checkpoint-N` in its `output_dir`."""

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

_used: set[str] = set()
"""Where this process has finished a training. The folders there are not those of a later one."""

log = logging.getLogger("reknit")


def state_in(folder: str) -> dict[str, Any] | None:
    """Return the trainer's state in a folder, or None if the folder is missing or half written."""
    try:
        return dict(json.loads(Path(folder, _STATE_FILE).read_bytes()))
    except (FileNotFoundError, json.JSONDecodeError):
        return None


def note_finished(output_dir: str) -> None:
    _used.add(os.path.realpath(output_dir))


def folder_to_resume(output_dir: str, asked: Any, *, may_guess: bool) -> str | None:
    """Return the whole folder that `resume_from_checkpoint` asks for. Without one, it is the newest."""
    is_first = os.path.realpath(output_dir) not in _used
    if asked is False or (asked is None and not (may_guess and is_first)):
        return None
    if asked is None or asked is True:
        return next(filter(state_in, _newest_first(output_dir)), None)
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
    trainer._load_from_checkpoint(folder, trainer.model_wrapped if trainer.is_fsdp_enabled else None)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)
    vars(trainer.state).update({name: saved[name] for name in _PROGRESS if name in saved})
    for callback in trainer.callback_handler.callbacks:
        if isinstance(exported := saved.get("stateful_callbacks", {}).get(type(callback).__name__), dict):
            vars(callback).update(exported.get("attributes", {}))
    return saved


def _newest_first(parent: str) -> list[str]:
    names = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in Path(parent).glob("checkpoint-*"))
    return [os.path.join(parent, each[0]) for each in sorted(filter(None, names), key=lambda n: -int(n[1]))]
