"""Saves the state of Keras callbacks, and keeps all ranks but the chief from writing their files."""

import copy
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf

from reknit.cluster.discovery import is_evaluator
from reknit.cluster.tf_config import current_cluster
from reknit.errors import ConfigError, StateError
from reknit.state import values
from reknit.state.inventory import State
from reknit.state.keras_kinds import is_a, keras_of
from reknit.state.outlines import outline_of
from reknit.state.tf_data_code import DataCode
from reknit.state.tf_variables import saved_with
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.reached import ModelCode, Reached

_STATE_FIELDS = {
    "EarlyStopping": ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": (
        "best", "epochs_since_last_save", "_batches_seen_since_last_saving", "_last_batch_seen",
    ),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_previous_epoch_iterations"),
}  # fmt: skip
_SET_UP_AGAIN = {"min_delta", "keys", "append_header"}
"""Keras changes these on first use, and would change a restored value once more."""
_MODEL = "model"  # Beside the callbacks, whose names end in a number.
_TEST_HOOKS = "on_test_begin", "on_test_batch_begin", "on_test_batch_end", "on_test_end"

log = logging.getLogger("reknit")


@contextmanager
def callback_list(
    model: Any, callbacks: Iterable[Any] | None, verbose: int | str, params: dict[str, Any]
) -> Iterator[Any]:
    """Yield Keras's list of the callbacks that this rank runs. Only the chief prints and keeps files."""
    callbacks = [] if is_evaluator() else list(callbacks or ())
    is_chief = not (current_cluster().rank or is_evaluator())
    if verbose == "auto":
        verbose = 1 if sys.stdout.isatty() else 2
    if any(is_a(each, "BackupAndRestore") for each in callbacks):
        raise ConfigError("`fit` resumes by itself, and BackupAndRestore would undo that. Leave it out.")
    with TemporaryDirectory() as scratch, ExitStack() as patches:
        for each in callbacks:
            # Every rank must save, since reading the metrics is a collective.
            if not is_chief and is_a(each, "ModelCheckpoint"):
                elsewhere = os.path.join(scratch, os.path.basename(each.filepath))
                patches.enter_context(replaced(each, filepath=elsewhere, _is_discarded=True))
        own = [each for each in callbacks if is_chief or not is_a(each, "CSVLogger", "TensorBoard")]
        yield keras_of(model).callbacks.CallbackList(
            own, add_progbar=is_chief and bool(verbose), model=model, verbose=verbose, **params
        )


def may_change_the_model_to_validate(callback: Any) -> bool:
    hooks = (getattr(callback, name) for name in _TEST_HOOKS)
    is_idle = all(getattr(hook, "__qualname__", "").startswith("Callback.") for hook in hooks)
    return not (is_idle or is_a(callback, "ProgbarLogger", "TensorBoard"))


class CallbackStates:
    """The callbacks' states by class and order, so that one can be added or dropped between launches."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        counts: Counter[str] = Counter()
        self._callbacks = {}
        for each in callbacks:
            counts[kind := type(each).__name__] += 1
            self._callbacks[f"{kind}_{counts[kind]}"] = each
        self._initial: dict[str, dict[str, Any]] = {}
        self._reached: dict[str, Reached] = {}
        self._is_restored = False
        self._held: dict[str, Any] | None = None

    def mark_initial(self, model: Any, state: State, feeds: Sequence[DataCode]) -> None:
        """Note the attributes of the script's own callbacks. Those that change from now on are state."""
        self._initial = {
            name: _outlines(each)
            for name, each in self._callbacks.items()
            if not (hasattr(each, "state_dict") or type(each).__module__.startswith(("keras.", "tf_keras.")))
        }

        def saved() -> set[int]:
            owners = model, *model.metrics, *state.values()
            return {id(each) for owner in owners for each in saved_with(owner)}

        self._reached = {
            name: Reached([each], model, saved, feeds)
            for name, each in self._callbacks.items()
            if not hasattr(each, "state_dict")
        } | {_MODEL: ModelCode(model, saved, feeds)}
        self.check_iterators()

    def check_variables(self) -> None:
        for each in self._reached.values():
            each.check_variables()

    def check_iterators(self) -> None:
        for each in self._reached.values():
            each.check_iterators()

    def mark_restored(self) -> None:
        """Save variables from now on. A restore would insist on any that the state had before it."""
        self._is_restored = True

    @contextmanager
    def held(self) -> Iterator[None]:
        """Have checkpoints during the block get the states from before it."""
        self._held = self.copy()
        try:
            yield
        finally:
            self._held = None

    def copy(self) -> dict[str, Any]:
        """Return the states as they are now. Keras never writes into its copies of the weights."""
        state = self.state_dict()
        arrays = (each for own in state.values() for each in own["fields"].get("best_weights") or ())
        return copy.deepcopy(state, {id(each): each for each in arrays})

    def state_dict(self) -> dict[str, Any]:
        if self._held:
            return self._held
        state = {name: _dump(each, self._changed(name)) for name, each in self._callbacks.items()}
        for name, each in self._reached.items() if self._is_restored else ():
            own = state.setdefault(name, {"fields": {}})
            own |= each.state_dict([*own["fields"], *_SET_UP_AGAIN])
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._callbacks.keys():
            _load(self._callbacks[name], state[name])
            for field in state[name]["fields"]:  # A later call of `fit` must save it too.
                self._initial.get(name, {}).pop(field, None)
        for name in state.keys() & self._reached.keys():
            self._reached[name].load_state_dict(state[name])

    def _changed(self, name: str) -> list[str]:
        if (initial := self._initial.get(name)) is None:
            return []
        now = _outlines(self._callbacks[name])
        return [key for key, outline in now.items() if key not in initial or initial[key] != outline]


def _outlines(callback: Any) -> dict[str, Any]:
    """Return, for each attribute that can be saved, a value that changes when it does."""

    def refer(path: str, value: Any) -> Any:
        if isinstance(value, tf.Tensor):
            return id(value)
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return [id(value), outline_of(value)] if is_numbers else None

    found = {}
    for name, value in vars(callback).items():
        if name not in _SET_UP_AGAIN:
            with suppress(StateError):
                found[name] = values.encode(value, refer)
    return found


def _dump(callback: Any, changed: list[str]) -> dict[str, Any]:
    # Match by name alone, since users copy these classes to change a line.
    kinds = [changed, *(_STATE_FIELDS.get(kind.__name__, ()) for kind in type(callback).__mro__)]
    fields = {name: vars(callback)[name] for names in kinds for name in names if name in vars(callback)}
    state = {"fields": fields}
    if hasattr(callback, "state_dict"):
        state["own"] = callback.state_dict()
    keeps_best = is_a(callback, "ModelCheckpoint") and callback.save_best_only
    if keeps_best and not hasattr(callback, "_is_discarded"):
        state["kept"] = {"path": callback.filepath} if tf.io.gfile.exists(callback.filepath) else {}
    if is_a(callback, "CSVLogger"):  # A replacement host has no file, and a restart may have rows too many.
        with tf.io.gfile.GFile(callback.filename, "rb") as file:
            state["file"] = {"text": file.read() if tf.io.gfile.exists(callback.filename) else b""}
    return state


def _load(callback: Any, state: dict[str, Any]) -> None:
    for name, value in state["fields"].items():
        live = vars(callback).get(name)
        if type(live) is type(value) is list:  # The script may have given it the list, to read it later.
            live[:] = value
        else:
            vars(callback)[name] = value
    if (kept := state.get("kept")) and not tf.io.gfile.exists(kept["path"]):
        log.warning("%s is gone, and ModelCheckpoint writes it again only for a better epoch.", kept["path"])
    if "own" in state:
        callback.load_state_dict(state["own"])
    if "file" in state:
        callback.on_train_end()
        with tf.io.gfile.GFile(callback.filename, "wb") as file:
            file.write(state["file"]["text"])
        with replaced(callback, append=True):
            callback.on_train_begin()
