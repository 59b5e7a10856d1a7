"""Which checkpoints to keep. Pure: nothing here touches storage."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from reknit.arguments import one_of, parse_interval
from reknit.checkpoint.manifest import Manifest, Mode, Notes, Spread
from reknit.checkpoint.names import Commit
from reknit.errors import ConfigError


@dataclass(frozen=True)
class Keep:
    """Keep the `last` checkpoints, one `every` so many steps or so much time, and the `best` by a metric."""

    last: int = 3
    every: int | str | None = None
    best: str | None = None
    mode: Mode = "min"

    def __post_init__(self) -> None:
        if type(self.last) is not int or self.last < 1:
            raise ConfigError(
                f"keep must be a Keep, or a number of checkpoints from 1 up, not {self.last!r}."
            )
        if self.every is not None:
            parse_interval(self.every, "Keep's every")
        if not isinstance(self.best, str | None):
            raise ConfigError(
                f'Keep\'s best must be the name of a metric, such as "loss", not {self.best!r}.'
            )
        one_of(self.mode, get_args(Mode), "Keep's mode")


class Summary(NamedTuple):
    commit: Commit
    time: float
    world_size: int
    has_nan: bool
    notes: Notes
    packs: dict[str, int]
    nbytes: int
    spread: Spread | None = None
    evaluation: Literal["awaited", "begun", "done"] | None = None
    """None in a run without an evaluator."""

    @classmethod
    def of(cls, found: Manifest) -> "Summary":
        packs = {key: pack.size for key, pack in found.packs.items()}
        nbytes = sum(length for pack in found.packs.values() for _, length in pack.pieces.values())
        return cls(
            found.commit,
            found.time,
            found.world_size,
            found.has_nan,
            found.notes,
            packs,
            nbytes,
            found.spread,
        )


def retained(whole: Sequence[Summary], keep: Keep) -> set[Commit]:
    """`whole` is in commit order. A step that was saved twice counts once."""
    distinct = sorted({each.commit.step: each for each in whole}.values(), key=lambda each: each.commit)
    kept = distinct[-keep.last :] + [each for each in whole if not each.has_nan][-1:]
    if keep.every is not None:
        kept += _milestones(distinct, keep.every)
    if keep.best:
        kept += ranked(whole, keep.best, keep.mode)[:1]
    # The one being scored may yet turn out to be the best.
    kept += unscored(distinct) + [each for each in whole if each.evaluation == "begun"][-1:]
    return {each.commit for each in kept}


def unscored(summaries: Sequence[Summary]) -> list[Summary]:
    """The newest two that an evaluator has still to get to."""
    waiting = itertools.takewhile(lambda each: each.evaluation != "done", reversed(summaries))
    return [each for each in waiting if each.evaluation][:2][::-1]


def ranked(summaries: Sequence[Summary], metric: str, mode: Mode) -> list[Summary]:
    """Those that have the metric, best first. A tie goes to the earlier."""
    sign = 1 if mode == "min" else -1
    scored = [each for each in summaries if metric in each.notes.metrics]
    return sorted(scored, key=lambda each: sign * each.notes.metrics[metric])


def _milestones(summaries: list[Summary], every: int | str) -> list[Summary]:
    """The first of each period, so that a later save never changes the choice."""
    steps, seconds = parse_interval(every, "every")
    firsts: dict[float, Summary] = {}
    for each in summaries:
        if seconds:
            firsts.setdefault(each.time // seconds, each)
        elif steps and (each.commit.step >= steps or each.commit.step == 0):
            firsts.setdefault(each.commit.step // steps, each)
    return list(firsts.values())
