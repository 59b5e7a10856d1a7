"""How a run begins: from its own newest checkpoint, from another run's, or afresh."""

import logging
from typing import NamedTuple

from reknit import units
from reknit.checkpoint.catalog import Catalog, Step
from reknit.checkpoint.engine import Engine
from reknit.checkpoint.retention import Summary
from reknit.checkpoint.selection import Selection
from reknit.checkpoint.sources import collect
from reknit.cluster.desk import current_desk
from reknit.cluster.group import LEFT_TO_THE_WATCHDOG, Topic
from reknit.errors import CheckpointError, ConfigError, StateError
from reknit.state.inventory import Backlog, Inventory, State
from reknit.storage import Location, open_store
from reknit.worker.outlet import Outlet
from reknit.worker.timekeeper import Timekeeper

_Terms = dict[str, dict[str, str]]
_COMPARE: Topic[_Terms, None] = Topic(_Terms, None)

log = logging.getLogger("reknit")


class WarmStart(NamedTuple):
    location: Location
    step: Step
    selection: Selection


class Entry(NamedTuple):
    resumed: Summary | None
    backlogs: list[Backlog]


def enter(
    engine: Engine, state: State, warm_start: WarmStart | None, outlet: Outlet, clock: Timekeeper
) -> Entry:
    inventory = engine.take_stock(state)
    collect(inventory)  # What cannot be saved is refused now, not at the first save.
    if engine.group.is_chief:
        for caution in dict.fromkeys(inventory.cautions):
            log.warning("%s", caution)
    if inventory.copies:
        raise StateError(
            f"{inventory.copies[0]!r} is the result of `state_dict()`, which does not change as training "
            "goes on. Put the object itself in the state."
        )
    engine.replaced = {name for name, holder in inventory.holders.items() if holder.kind == "plain"}
    backlogs = list(inventory.backlogs.values())
    terms = {name: each._reknit_terms() for name, each in inventory.inputs.items()}
    for each in inventory.inputs.values():
        each._reknit_watch(clock.beat)
    del inventory
    # Before restoring, so that an older job can commit nothing that this one would miss.
    engine.claim(wait_for_ranks=LEFT_TO_THE_WATCHDOG if current_desk() else 0)
    engine.group.agree(_COMPARE, "compare its input", lambda: terms, _check_alike, engine.store.timeout)
    with clock.phase("restoring"):
        if restored := engine.restore(lambda: engine.take_stock(state), "latest", Selection()):
            summary = restored.summary
            stopped = ", where the run was stopped" * summary.notes.stopped
            outlet.note(f"Resumed from step {summary.commit.step}{stopped}.")
            if summary.has_nan and engine.group.is_chief:
                log.warning(
                    "Step %d has NaN in its tensors. `reknit checkpoints list` shows one without.",
                    summary.commit.step,
                )
            return Entry(summary, backlogs)
        if warm_start:
            _start_from(warm_start, engine, state, outlet)
    return Entry(None, backlogs)


def _check_alike(reports: list[_Terms]) -> None:
    seen: dict[tuple[str, str], dict[str, list[int]]] = {}
    for rank, report in enumerate(reports):
        for name, terms in report.items():
            for term, value in terms.items():
                seen.setdefault((name, term), {}).setdefault(value, []).append(rank)
    for (name, term), values in seen.items():
        if len(values) > 1:
            sides = "; ".join(f"{value} on {units.ranks(ranks)}" for value, ranks in list(values.items())[:4])
            raise ConfigError(
                f"The ranks differ in the {term} of {name!r}: {sides}. They divide one sequence, so they "
                "would repeat some records and miss others. Give every rank the same files, in the same "
                "order, and the same options. For a rank's own data, pass solo=True."
            )


def _start_from(warm_start: WarmStart, engine: Engine, state: State, outlet: Outlet) -> None:
    # Without the global generators: a new run has a seed of its own.
    catalog = Catalog(open_store(warm_start.location, timeout=engine.store.timeout))
    restored = engine.restore(lambda: Inventory(state), warm_start.step, warm_start.selection, catalog)
    if restored is None:
        raise CheckpointError(
            f"init_from is {catalog.store.location}, which has no checkpoint. "
            "Correct it, or bring other formats in with `reknit checkpoints import`."
        )
    outlet.note(f"Starting from {catalog.store.location}. {restored.report}")
