"""Selects the parts of a checkpoint to restore, and their names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from reknit import units
from reknit.errors import ConfigError, StateError

Patterns = str | Iterable[str]


class Selection:
    """A pattern is a name, the start of names up to a "/" or ".", or a glob. It sees names after `rename`."""

    def __init__(
        self,
        only: Patterns | None = None,
        skip: Patterns = (),
        rename: Mapping[str, str] | None = None,
        broadcast: Patterns = (),
        *,
        always: str | None = None,
    ):
        """What is under `always` is wanted whatever the patterns say, and applies them itself."""
        self._always = always
        self._only = None if only is None else _patterns(only, "only")
        self._skip = _patterns(skip or (), "skip")
        self._rename = {old.rstrip("/."): new.rstrip("/.") for old, new in (rename or {}).items()}
        self.broadcast = _patterns(broadcast or (), "broadcast")
        if self._only == []:
            raise ConfigError("`only` is empty, so nothing would be restored. Name a part, or pass None.")
        self.is_everything = self._only is None and not self._skip and not self._rename

    def wants(self, name: str) -> bool:
        if self.is_everything or (self._always and is_under(name, self._always)):
            return True
        is_chosen = self._only is None or any(_matches(name, pattern) for pattern in self._only)
        return is_chosen and not any(_matches(name, pattern) for pattern in self._skip)

    def is_broadcast(self, name: str) -> bool:
        """Return whether rank 0's copy serves for all at another world size."""
        return any(_matches(name, pattern) for pattern in self.broadcast)

    def renamed(self, name: str) -> str:
        if not self._rename:
            return name
        old = max((old for old in self._rename if is_under(name, old)), key=len, default=None)
        return name if old is None else self._rename[old] + name[len(old) :]

    def check_used(self, saved: Iterable[str], live: Iterable[str]) -> None:
        """Raise if a pattern matched nothing, since a typo would leave part of a model untrained."""
        if self.is_everything:
            return
        saved = list(saved)
        known = {*map(self.renamed, saved), *live}
        idle = [("rename", old) for old in self._rename if not any(is_under(name, old) for name in saved)]
        idle += [
            (option, pattern)
            for option, patterns in (("only", self._only or []), ("skip", self._skip))
            for pattern in patterns
            if not any(_matches(name, pattern) for name in known)
        ]
        if idle:
            option, pattern = idle[0]
            tops = sorted({name.partition("/")[0] for name in (*saved, *known)})
            hint = (
                units.did_you_mean(pattern, [*tops, *known]) or f" Names start with: {', '.join(tops[:20])}."
            )
            raise StateError(f"`{option}` has {pattern!r}, which matches nothing.{hint}")


@dataclass(frozen=True)
class Report:
    """What a restore did on this rank."""

    step: int
    loaded: list[str]
    untouched: list[str]
    """In the state, and left as they were."""
    unused: list[str]
    """In the checkpoint, and not read."""
    renamed: dict[str, str]

    def __str__(self) -> str:
        lines = [f"loaded {_outline(self.loaded)}"]
        if self.renamed:
            lines.append(f"renamed {_outline([f'{old} to {new}' for old, new in self.renamed.items()])}")
        if self.untouched:
            lines.append(f"left as they were {_outline(self.untouched)}")
        if self.unused:
            lines.append(f"not used from the checkpoint {_outline(self.unused)}")
        return f"From step {self.step}:{units.bullets(lines)}"


def _outline(names: list[str]) -> str:
    return f"{units.count(len(names), 'item')}: {', '.join(names[:4])}{', ...' if len(names) > 4 else ''}"


def _patterns(given: Patterns, option: str) -> list[str]:
    patterns = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ConfigError(f'`{option}` takes names such as "model" or "model/head", not {given!r}.')
    return [pattern.rstrip("/.") for pattern in patterns]


def is_under(name: str, start: str) -> bool:
    return name.startswith(start) and name[len(start) : len(start) + 1] in ("", "/", ".")


def _matches(name: str, pattern: str) -> bool:
    return is_under(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[/.]*")
