"""A script's text in its two forms, and the seeded choices that it is made from."""

import random
import textwrap
from dataclasses import dataclass, field

_PLAIN, _REKNIT = "  # plain", "  # reknit"


class Choices:
    def __init__(self, seed):
        self.made = {}
        self._seed = seed

    def pick(self, name, /, *options, **weights):
        """Choose one of the options, or one of the names by its weight."""
        # Each choice has its own generator, so that a new one leaves the other seeds' scripts as they are.
        generator = random.Random(f"{self._seed}/{name}")
        self.made[name] = generator.choices(options or list(weights), list(weights.values()) or None)[0]
        return self.made[name]

    def chance(self, name, probability):
        self.made[name] = random.Random(f"{self._seed}/{name}").random() < probability
        return self.made[name]


@dataclass
class Script:
    seed: int
    kind: str
    ranks: int
    choices: dict
    text: str = ""
    """Both forms, with a mark on each line that only one of them has."""
    files: dict = field(default_factory=dict)
    has_plain_answer: bool = True
    """Otherwise reknit draws other random numbers by design, and an undisturbed run gives the answer."""

    @property
    def plain(self):
        return self._form(_PLAIN, without=_REKNIT)

    @property
    def with_reknit(self):
        return self._form(_REKNIT, without=_PLAIN)

    @property
    def diff(self):
        signs = {_PLAIN: "-", _REKNIT: "+", "": " "}
        marked = ((line, next(filter(line.endswith, signs))) for line in self.text.splitlines())
        return "\n".join(f"{signs[mark]} {line.removesuffix(mark)}" for line, mark in marked)

    def _form(self, mark, without):
        kept = (line.removesuffix(mark) for line in self.text.splitlines() if not line.endswith(without))
        return "\n".join(kept) + "\n"


def lines(*parts):
    """Join pieces of code, and leave out those that are false."""
    return "\n".join(textwrap.dedent(part).strip("\n").rstrip() for part in parts if part)


def block(head, *body):
    return f"{lines(head)}\n{textwrap.indent(lines(*body), '    ')}"


def either(plain, with_reknit):
    marked = [line + _PLAIN for line in lines(plain).splitlines()]
    return "\n".join(marked + [line + _REKNIT for line in lines(with_reknit).splitlines()])


def only_reknit(code):
    return either("", code)
