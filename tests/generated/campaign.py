"""Tries many scripts, one process at a time, in forks of a process that has imported their framework."""

import gc
import importlib
import itertools
import json
import pkgutil
import shutil
import sys

from generated import forks, trials
from generated.trials import PASSES, Outcome

_TORCH = "torch", "torch._dynamo", "torch.distributed", "torchdata.stateful_dataloader", "tqdm"
_IMPORTS = {
    "torch": _TORCH,
    "ddp": _TORCH,
    "accelerate": (*_TORCH, "accelerate"),
    "transformers": (*_TORCH, "transformers.trainer"),
    "lightning": (*_TORCH, "lightning"),
    "keras": ("tensorflow", "keras"),
}
_ADAPTERS = {"transformers": "transformers", "lightning": "lightning", "keras": "tensorflow"}
_AT_ONCE = 25


def try_all(scripts, folder):
    """Return each script's outcome. Those that do not pass are printed at once, and keep their folders."""
    (folder / "outcomes").touch()
    for kind in _IMPORTS:
        if of_kind := [each for each in scripts if each.kind == kind]:
            assert forks.wait(forks.fork(_try_kind, kind, of_kind, folder)) == 0
    return [Outcome(**json.loads(line)) for line in (folder / "outcomes").read_text().splitlines()]


def _try_kind(kind, scripts, folder):
    _import(_IMPORTS[kind])
    remaining = iter(scripts)
    while some := list(itertools.islice(remaining, _AT_ONCE)):
        assert "reknit" not in sys.modules, "the right answer must not depend on reknit"
        for script in some:
            if script.has_plain_answer:
                trials.run_undisturbed(script, script.plain, folder / f"{script.seed}/right")
        assert forks.wait(forks.fork(_try_with_reknit, kind, some, folder)) == 0


def _try_with_reknit(kind, scripts, folder):
    _import(_modules_of_reknit(kind))
    for script in scripts:
        right = folder / f"{script.seed}/right"
        if not script.has_plain_answer:
            trials.run_undisturbed(script, script.with_reknit, right)
        if all((right / f"report-{rank}").exists() for rank in range(script.ranks)):
            outcome = trials.judge(script, right, folder / f"{script.seed}/interrupted")
        else:
            outcome = Outcome(script.seed, "broken", (right / "log").read_text().splitlines()[-12:])
        with (folder / "outcomes").open("a") as file:
            print(json.dumps(vars(outcome)), file=file)
        if outcome.verdict in PASSES:
            shutil.rmtree(right.parent)
        else:
            _print_failure(script, outcome, right.parent)


def _modules_of_reknit(kind):
    """Return those that each fork would otherwise import again."""
    names = ["reknit.cli", "reknit.agent.main", "reknit.worker.run", "reknit.worker.bootstrap.main"]
    if kind in _ADAPTERS:
        names.append(f"reknit.{_ADAPTERS[kind]}")
    packages = ["cli", "cli.checkpoints", *["state", "worker", "worker.loops", "torch"] * (kind != "keras")]
    for package in (importlib.import_module(f"reknit.{each}") for each in packages):
        found = (each.name for each in pkgutil.iter_modules(package.__path__))
        names += [f"{package.__name__}.{each}" for each in found if not each.startswith(("tf_", "keras_"))]
    return [*names, "reknit.records", "rich.progress"]


def _import(names):
    gc.disable()
    for name in names:
        importlib.import_module(name)
    gc.freeze()  # Or each fork would walk, and so copy, all that was imported.
    gc.enable()


def _print_failure(script, outcome, folder):
    print(
        f"Seed {script.seed}: {outcome.verdict}. Lines with - are the plain script's, and with + reknit's.",
        script.diff,
        f"Launcher: {outcome.launcher}. The line numbers are those of {folder}/interrupted/as_written.py.",
        *outcome.signals,
        *outcome.details,
        f"Repeat it with: make generated FIRST_SEED={script.seed} SCRIPTS=1\n",
        sep="\n",
        flush=True,
    )
