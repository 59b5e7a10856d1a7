"""Runs a Trainer script without reknit, and with it under interruptions, all from one warm process."""

import functools
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing import connection
from pathlib import Path

import pytest
import transformers
from accelerate.state import AcceleratorState, GradientState

import reknit
from reknit.worker import resume
from reknit.worker.trainers.run import finished_stages

from support.hf_scripts import Script, best_model, outcome
from support.processes import PATIENCE, free_port


@pytest.fixture(autouse=True)
def small_heap(quick_loader_exit):
    """Each run searches the heap, and a test starts dozens. This hides the libraries' objects from that."""
    gc.freeze()
    yield
    gc.unfreeze()


class Killed(Exception):
    pass


class Faults(transformers.TrainerCallback):
    """Calls `fault(event, step)` between any two places that a run can resume from."""

    def __init__(self, fault):
        for event in "step_begin", "evaluate", "save", "epoch_end":
            setattr(self, f"on_{event}", lambda args, state, *_, e=event, **__: fault(e, state.global_step))


def preempt_always():
    return lambda event, step: signal.raise_signal(signal.SIGTERM)


def kill_often():
    _events = itertools.count(1)  # The underscore keeps reknit from restoring it.

    def fault(event, step):
        if next(_events) == 5:
            raise Killed

    return fault


def at(when, step, how="kill"):
    def fault(*now):
        if now == (when, step):
            if how == "kill":
                raise Killed
            signal.raise_signal(signal.SIGTERM)

    return fault


def new_process():
    for remembered in resume._runs_left, finished_stages:
        remembered.clear()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train(make, folder, fault=None, *, options=None, resume_from=None, arguments=None):
    """Run the script once. `options` are those of `attach`, or None for a script without reknit."""
    new_process()
    trainer = make(Script(folder / "out", **arguments or {}))
    if fault:
        trainer.add_callback(Faults(fault))
    if options is not None:
        reknit.transformers.attach(trainer, **{"directory": folder / "run"} | options)
    try:
        return outcome(trainer, trainer.train(resume_from))
    except Killed:
        return None
    except SystemExit as exit:
        if exit.code != 75:
            raise
        return None


@functools.cache
def _import_everything():
    """Or each fork would import the model, the optimizer and the adapter again."""
    with tempfile.TemporaryDirectory() as folder:
        train(best_model, Path(folder), options={}, arguments={"max_steps": 1})


def train_on(ranks, *arguments, **named):
    """Run `train` on several forked ranks, and return what each has returned."""
    _import_everything()
    port, context = free_port(), multiprocessing.get_context("fork")

    def work(rank, pipe):
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            pipe.send(train(*arguments, **named))
        except Exception as error:  # noqa: BLE001
            traceback.print_exc(file=sys.stderr)
            pipe.send(error)
        pipe.recv()  # Rank 0 serves the others until they are done.

    pipes = [context.Pipe() for _ in range(ranks)]
    processes = [context.Process(target=work, args=(rank, pipes[rank][1])) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        results = {}
        while waiting := [pipe for pipe, _ in pipes if pipe not in results]:
            pipe = connection.wait(waiting, PATIENCE)[0]
            results[pipe] = pipe.recv()
            if isinstance(results[pipe], Exception):
                raise results[pipe]
        return [results[pipe] for pipe, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def until_done(run):
    """Call `run` until the script ends. Return its result, and the number of processes that it took."""
    for count in range(1, 100):
        if (result := run()) and (not isinstance(result, list) or all(result)):
            return result, count
    raise AssertionError("The run makes no progress.")
