"""Undoes what the top of the block does to a restored state, before a loop on `steps` or `advance`.

The checkpoint already has that code's effect, as of `ema.load_state_dict(model.state_dict())`.
"""

import gc
import itertools
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

from reknit.errors import ConfigError
from reknit.state.inputs import ResumableInput, input_of
from reknit.worker.loops.checks import has_an_iterator
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.loader_refusals import may_hold_a_loader
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import script_states, set_global_states
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import header_of, line_of, lines_of, statements_in
from reknit.worker.loops.tracing import Tracer
from reknit.worker.session import Session
from reknit.worker.undo import UndoPoint


class BlockUndo:
    _entry: tuple[FrameType, int]

    def __init__(self, session: Session, knows_its_step: Callable[[], bool]) -> None:
        self.read_early: list[ResumableInput] = []
        """The inputs from which a `zip` has already taken the first step's batch."""
        self._session = session
        self._knows_its_step = knows_its_step
        self._from_entry: UndoPoint | None = None
        self._tracer: Tracer | None = None
        self._is_checked = False
        self._shape: dict[str, object] = {}
        self._sizes: dict[str, tuple[int, ...]] | None = None

    def enter(self, script: FrameType, saved: Place | None) -> None:
        """`saved` is where the checkpoint's loop stood."""
        self._entry = script, script.f_lineno
        if not (self._session.step or self._session.run_number or _begins_with_loop(script)):
            self._shape = self._shape_now()
        # An undo reads all of the state twice, which delays a restart.
        if saved and self._session.is_resumed and (saved["follows_a_loop"] or not _begins_with_loop(script)):
            self._from_entry = self._session.undo_point()

    def statement(self) -> list[int]:
        """Return a name for the block's code, and where the statement begins that holds the present loop."""
        (script, entry_line), code = self._entry, self._entry[0].f_code
        around = (each for each in statements_in(code) if each.header > entry_line)
        line = min([script.f_lineno, *(each.header for each in around if each.holds(script.f_lineno))])
        return [zlib.crc32(code.co_code), lines_of(code, line, line)[0][0].offset]

    def await_statement(self, statement: list[int]) -> None:
        """Undo when the script gets there, since one that knows its step may skip a finished loop."""
        script, (checksum, offset) = self._entry[0], statement

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if event == "line" and frame.f_lasti >= offset:
                self.undo()

        if self._from_entry and checksum == zlib.crc32(script.f_code.co_code):
            self._tracer = Tracer(on_event)
            self._tracer.follow(script)

    def cancel(self) -> None:
        if self._tracer:
            self._tracer.stop()

    def undo(self) -> None:
        """Undo it, unless that has been done. The generators stay, since a loader may be on its way back."""
        self.cancel()
        undo, self._from_entry = self._from_entry, None
        if undo:
            states = script_states()
            undo(self._in_use(), self.report)
            set_global_states(states)

    def take_over(self) -> Callable[[], object]:
        """Return the undo for a script that passes over earlier loops, and runs the code between them too."""
        self.cancel()
        undo, self._from_entry = self._from_entry or self._session.undo_point(), None
        return lambda: undo(self._in_use())

    def check_first_loop(self) -> None:
        """Raise if the top of a new run's block has drawn from an iterator that an undo could not move."""
        self.check_shape()
        session, was_checked, self._is_checked = self._session, self._is_checked, True
        for name, each in () if was_checked or session.step or session.run_number else self._iterables():
            if getattr(getattr(each, "_iterator", None), "_num_yielded", 0) or _is_being_read(each):
                raise ConfigError(
                    f"The script reads from {name!r} before its loop. A restart would do that again, and so "
                    "skip a batch. Take the first batch inside the loop, or use `reknit.torch.Batches`."
                )

    def check_shape(self) -> None:
        """Raise if the top of a new run's block has added to the state, which a restore would not find."""
        self._check_sizes()
        before, self._shape = self._shape, {}
        for name, now in self._shape_now().items() if before else ():
            if now != before.get(name, now) and not (isinstance(now, int) and self._knows_its_step()):
                raise ConfigError(
                    f"The top of the `with` block changes which parameters or buffers {name!r} has, so a "
                    "restart could not restore it. Move that code above the block."
                )

    def note_loop_ended(self) -> None:
        self._sizes = self._sizes_now()

    def _check_sizes(self) -> None:
        """Raise if the code between two loops has given a model parameters that a restore would not find."""
        before, self._sizes = self._sizes, None
        if before and (changed := self._sizes_now().items() ^ before.items()):
            raise ConfigError(
                f"The code between two loops changes the parameter {min(changed)[0]!r}, so a restart could "
                "not restore it. End the `with` block there, and train on in a `Run` with another directory."
            )

    def _sizes_now(self) -> dict[str, tuple[int, ...]]:
        """Pruning only renames a parameter."""
        models = [
            (name, each) for name, each in self._session.objects.items() if hasattr(each, "named_modules")
        ]
        return {
            f"{name}/{path.removesuffix('_orig')}": tuple(each.shape)
            for name, model in models
            for path, each in model.named_parameters()
            if not hasattr(each, "materialize")
        }

    def _shape_now(self) -> dict[str, object]:
        """Return the names in each model, and the number of groups in each optimizer."""
        shapes: dict[str, object] = {}
        for name, each in self._session.objects.items():
            if hasattr(each, "param_groups"):
                shapes[name] = len(each.param_groups)
            elif hasattr(each, "named_modules"):
                own = (
                    {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
                    for module in each.modules()
                )
                shapes[name] = Counter(key for keys in own for key in keys)
        return shapes

    def report(self, changed: list[str]) -> None:
        self._session.note(
            f"The code before the loop has changed {', '.join(changed)} again, which is undone, so that "
            "nothing is applied twice. If that was an edit of a setting, make it before the `with` block."
        )

    def _in_use(self) -> list[str]:
        """Return the state's loaders and streams that the script has begun to read for the next step."""
        early = {id(each.identity()) for each in self.read_early}
        inputs = ((name, input_of(each)) for name, each in self._session.objects.items())
        return [
            *(name for name, each in inputs if each and id(each.identity()) in early),
            *(name for name, each in self._iterables() if has_an_iterator(each) or _is_being_read(each)),
        ]

    def _iterables(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self._session.objects.items() if may_hold_a_loader(each)]


def _is_being_read(stream: object) -> bool:
    if hasattr(stream, "__next__") or hasattr(stream, "next_iter_state"):
        return False
    return any(type(each) is GeneratorType and each.gi_suspended for each in gc.get_referrers(stream))


def _begins_with_loop(script: FrameType) -> bool:
    code = script.f_code
    later = (line_of(each) for each in instructions_of(code) if each.offset > script.f_lasti)
    first = next((each for each in later if each > script.f_lineno), 0)
    loop = next((each for each in statements_in(code) if each.header == first), None)
    if not loop:
        return False
    whole = itertools.chain(*lines_of(code, first, loop.last))
    return "steps" in names_in(header_of(code, loop)) or "advance" in names_in(whole)
