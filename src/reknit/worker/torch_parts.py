"""What a session saves beside the state of a PyTorch script, and what it does with that on a resume."""

import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal

from reknit import units
from reknit.ipc.context import current_context
from reknit.state import torch_ddp, torch_edits, torch_training
from reknit.state.inventory import RunPart
from reknit.state.torch_deepspeed import DeepSpeedEngines
from reknit.worker.resume import ResumePoint
from reknit.worker.telemetry.sink import EventSink


class TorchParts:
    def __init__(self) -> None:
        self._launch = _elastic_launch()
        self._edits = torch_edits.TorchHyperparameters(self._launch)
        self._buckets = torch_ddp.DDPBuckets() if torch_ddp.sums_depend_on_buckets() else None
        self.by_name: dict[str, RunPart] = {
            "deepspeed": DeepSpeedEngines(
                may_resize=self._launch is not None
            ),  # The others see what it adds.
            **torch_training.run_parts(),
            "hyperparameters": self._edits,
        }
        if self._buckets:
            self.by_name["buckets"] = self._buckets

    def is_settling(self) -> bool:
        """Return whether DDP is in the middle of fixing its buckets, where no save would resume exactly."""
        return bool(self._buckets and self._buckets.is_settling())

    def mark_caught_up(self) -> None:
        if self._buckets:
            self._buckets.forget_saved()

    def choose_hyperparameters(
        self, choice: Literal["edited", "saved", "script"], resumed: ResumePoint, sink: EventSink
    ) -> None:
        """Settle between the restored ones and the script's."""
        edits, then, now = self._edits, resumed.summary and resumed.summary.notes.origin, resumed.origin
        if then and then.run < now.run:  # The script has set them since its last run in this directory.
            edits.take_scripts()
        elif choice == "saved" or (then and (then.run > now.run or (now.job and then.job == now.job))):
            self._keep_saved(resumed, sink)  # A restart must go on exactly as the job would have.
        elif choice == "script":
            edits.take_scripts()
        elif self._is_only_resized() and edits.edits():
            sink.note(
                "The script's settings differ on this number of ranks, so the checkpoint's stay. If you have "
                "edited them elsewhere, any change to the script or its arguments makes that count."
            )
            self._keep_saved(resumed, sink)
        elif changes := edits.apply_edits():
            sink.note(f"The script was edited, and its new settings take effect:{units.bullets(changes)}")

    def _is_only_resized(self) -> bool:
        then, now = self._edits.recorded_launch, self._launch
        return bool(then and now and then["script"] == now["script"] and then["ranks"] != now["ranks"])

    def _keep_saved(self, resumed: ResumePoint, sink: EventSink) -> None:
        if self._launch and not resumed.is_stage:  # A trainer fits its own schedule to another size.
            for name in self._edits.restore_functions():
                sink.note(
                    f"warning: The function of {name!r} gives other rates than when the run began. If it "
                    "depends on the number of ranks, use constants there."
                )
        self._edits.keep_saved()

    def close(self) -> None:
        if self._buckets:
            self._buckets.close()


def _elastic_launch() -> dict[str, int] | None:
    """Return what tells an edit from a change of size, for a job with `--min-hosts`."""
    if not ((worker := current_context()) and worker.full_world_size):
        return None
    # Paths may differ between hosts, and all ranks must decide alike.
    checksum = zlib.crc32(os.fsencode("\0".join(each for each in sys.argv[1:] if "/" not in each)))
    with suppress(AttributeError, OSError):
        checksum = zlib.crc32(Path(sys.modules["__main__"].__file__ or "").read_bytes(), checksum)
    return {"ranks": worker.world_size, "script": checksum}
