"""Chooses how a script is launched and where it is interrupted."""

import ast
import itertools
import random
from dataclasses import asdict, dataclass, field

FORKS, FORKED_AGENT, AGENT = "forks", "reknit run with forked workers", "reknit run"


@dataclass
class Plan:
    launcher: str = FORKS
    snapshots: str = "off"
    waits_for_saves: bool = False
    interruptions: list = field(default_factory=list)
    """One for each process: its rank, its signal, the count of points before it, and a further delay."""

    as_dict = asdict


def launcher_of(script):
    """Few scripts get the unchanged command, whose imports take ten times as long as all the rest."""
    weights = {FORKS: 50, FORKED_AGENT: 100 if script.ranks > 1 else 48, AGENT: 2}
    return random.Random(f"{script.seed}/launcher").choices(list(weights), list(weights.values()))[0]


def plan_of(script, points):
    """Spread two to four interruptions over a script that passes so many points when undisturbed."""
    generator = random.Random(f"{script.seed}/interruptions")
    plan = Plan(launcher_of(script), waits_for_saves=generator.random() < 0.8)
    if plan.launcher != FORKS:
        plan.snapshots = generator.choice(["auto", "every-step", *["step records"] * 2 * (script.ranks > 1)])
    # Some land in the last few statements, where the loop ends and the last checkpoint is made.
    places = [generator.randint(1, points) for _ in range(generator.randint(2, 3))]
    places += [points - generator.randint(0, 6)] * (generator.random() < 0.4)
    for before, place in itertools.pairwise([0, *sorted(places)]):
        is_kill = generator.random() < 0.6
        plan.interruptions.append(
            {
                "rank": generator.randrange(script.ranks),
                "signal": "SIGKILL" if is_kill else "SIGTERM",
                "point": place - before,
                "delay": generator.uniform(0, 0.02) if is_kill and generator.random() < 0.3 else 0,
            }
        )
    return plan


def with_points(source):
    """Return the script with a call of `probe.point` before each statement that may run in training."""
    tree = ast.parse(source)
    for statement in tree.body:
        _add_points(statement)
    return f"from generated import probe as _probe\n_probe.start()\n{ast.unparse(tree)}\n"


def _add_points(node):
    if isinstance(node, ast.FunctionDef) and (node.name.startswith("__") or node.name == "forward"):
        return
    for name in "body", "orelse":
        statements = getattr(node, name, [])
        for each in statements:
            _add_points(each)
        if statements and not isinstance(node, ast.ClassDef):
            points = [ast.parse(f"_probe.point({each.lineno})").body[0] for each in statements]
            setattr(node, name, list(itertools.chain(*zip(points, statements, strict=True))))
