"""Decides whether a job is restarted by default, which harms a script that would begin again at step 0."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reknit.config.job import Job
from reknit.ipc.script_source import entry_files, imported_by, project_nodes

_RUN = "`with reknit.Run(state) as run:` around the loop"


def job_to_run(settings: Mapping[str, Any]) -> Job:
    """Return the job, with the line that its script lacks unless the source shows an import of reknit."""
    job = Job(**settings)
    if "max_restarts" in settings or not (job.script or job.module):
        return job
    path = (job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")) or "").split(os.pathsep)
    if job.module and not entry_files(job.command, ["", *path]):  # Then it is installed.
        path += [each for each in sys.path if entry_files(job.command, [each])][:1]
    certain = project_nodes(job.command, path, only_certain=True)
    modules = (name for node in certain if not getattr(node, "level", 0) for name in _modules_of(node))
    if any(name.partition(".")[0] == "reknit" for name in modules):
        return job
    words = set[str]()
    for node in project_nodes(job.command, path):
        words.update(part for name in imported_by(node) for part in name.split("."))
        words.add(getattr(node, "attr", ""))
    return replace(job, missing_line=_line_for(words))


def _modules_of(node: Any) -> list[str]:
    return imported_by(node)[: 1 if hasattr(node, "module") else None]


def _line_for(words: set[str]) -> str:
    """Return what to add to a script that has these words in its imports and attributes."""
    if words & {"lightning", "pytorch_lightning"} and "Trainer" in words:
        return "`reknit.lightning.attach(trainer)` before `trainer.fit`"
    if words & {"transformers", "trl"} and any(word.endswith("Trainer") for word in words):
        return "`reknit.transformers.attach(trainer)` before `trainer.train`"
    if words & {"tensorflow", "keras", "tf_keras"} and "fit" in words and "torch" not in words:
        return "`reknit.tensorflow.fit(model, ...)` in place of `model.fit`"
    return _RUN
