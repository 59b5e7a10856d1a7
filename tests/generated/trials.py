"""Runs one script in each of its forms, and gives the verdict."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field

from generated import comparing, launchers
from generated.interruptions import Plan, plan_of, with_points

PASSES = "equal", "refused"
_REFUSAL = re.compile(r"\b(?:ConfigError|StateError): (.*)")


@dataclass
class Outcome:
    seed: int
    verdict: str
    """One of `PASSES`, or "different", "failed", or "broken" if the plain script does not run."""
    details: list
    launcher: str = ""
    signals: list = field(default_factory=list)
    resumed_from: dict = field(default_factory=dict)


def run_undisturbed(script, source, folder):
    _prepare(script, source, folder, Plan())
    launchers.run_job(folder, Plan(), script.ranks)


def judge(script, right, folder):
    """Run the script with reknit under interruptions, and compare it with the run in the folder `right`."""
    plan = plan_of(script, comparing.report_in(right, 0)["points"])
    _prepare(script, script.with_reknit, folder, plan)
    for _ in range(len(plan.interruptions) + 1):
        if (status := launchers.run_job(folder, plan, script.ranks)) != launchers.PREEMPTED:
            break
    log = "".join(each.read_text() for each in [*folder.glob("run/logs/**/*.log"), folder / "log"])
    if status == 0:
        details = comparing.differences(right, folder, script.ranks) or _check_checkpoint(right, folder)
        verdict = "different" if details else "equal"
    elif status != launchers.HUNG and (refusal := _REFUSAL.search(log)):
        verdict, details = "refused", [refusal[1]]
    else:
        verdict, details = "failed", [f"The job's status is {status}.", *log.splitlines()[-25:]]
    signals = (folder / "signals").read_text().splitlines()
    return Outcome(script.seed, verdict, details, plan.launcher, signals, _resumed_from(folder))


def _prepare(script, source, folder, plan):
    folder.mkdir(parents=True)
    files = {"train.py": with_points(source), "plan.json": json.dumps(plan.as_dict()), "signals": ""}
    for name, text in (script.files | files | {"as_written.py": source}).items():
        (folder / name).write_text(text)


def _check_checkpoint(right, folder):
    if launchers.command(folder, "checkpoints", "export", "run", "last.safetensors", "--rank=0", "--raw"):
        return ["The last checkpoint cannot be exported."]
    return comparing.missing_from_checkpoint(right, folder / "last.safetensors")


def _resumed_from(folder):
    said = re.findall(r"Resumed from step \d+(.*)", (folder / "log").read_text(errors="replace"))
    sources = {"rescued": "rescue", "snapshot in memory": "snapshot", "": "checkpoint"}
    return Counter(next(name for words, name in sources.items() if words in each) for each in said)
