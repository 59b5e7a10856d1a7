"""What a session saves beside the state of a PyTorch script, and what it does with that on a resume."""

from typing import Literal

from reknit import units
from reknit.state import torch_ddp, torch_edits, torch_training
from reknit.state.inventory import RunPart
from reknit.worker.resume import ResumePoint
from reknit.worker.telemetry.sink import EventSink


class TorchParts:
    def __init__(self) -> None:
        self._edits = torch_edits.TorchHyperparameters()
        self._buckets = torch_ddp.DDPBuckets() if torch_ddp.sums_depend_on_buckets() else None
        self.by_name: dict[str, RunPart] = {**torch_training.run_parts(), "hyperparameters": self._edits}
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
            edits.keep_saved()  # A restart must go on exactly as the job would have.
        elif choice == "script":
            edits.take_scripts()
        elif changes := edits.apply_edits():
            sink.note(f"The script was edited, and its new settings take effect:{units.bullets(changes)}")

    def close(self) -> None:
        if self._buckets:
            self._buckets.close()
