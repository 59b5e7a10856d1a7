"""Writes scripts that keep a changing value in one of the many places that Python has for it."""

import random
import sys
import types

PRELUDE = """
import array, collections, dataclasses, enum, functools, random, types
import numpy as np
import torch

Pair = collections.namedtuple("Pair", "first second")
Split = enum.Enum("Split", "TRAIN TEST")

class Box:
    def __init__(self, value):
        self.value = value
    def get(self):
        return self.value

class Private:
    def __init__(self, value):
        self.__value = value
    def __call__(self):
        return self.__value

@dataclasses.dataclass(slots=True)
class Slotted:
    value: object

class Rows(list):
    pass

class Settings(dict):
    __getattr__ = dict.__getitem__

class Layer(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.held = value

def closure(value):
    return lambda: value

def default(value):
    return lambda *, kept=value: kept

def decorated(value):
    @torch.no_grad()
    def get():
        return value
    return get

def in_a_class(value):
    class Registry:
        kept = [value]  # A function would become a method.
    return Registry()

def in_a_method(value):
    class Callback:
        def get(self):
            return value
    return Callback()

def on_a_function(value):
    def function():
        pass
    function.kept = value
    return function

def on_a_tensor(value):
    tensor = torch.nn.Parameter(torch.zeros(1))
    tensor.kept = value
    return tensor

def counter():
    total = torch.zeros(())
    def add():
        nonlocal total
        total = total + 1
        return total
    return add

class Tally:
    count = 0
    def add(self):
        self.count += 1
        return self.count

class Queue:
    def __init__(self):
        self.tasks = [Box(each) for each in range(9)]
    def turn(self):
        self.tasks.append(self.tasks.pop(0))
        return self.tasks[0].value
    def take(self):
        return self.tasks.pop().value

class Swapping:
    def __init__(self):
        self.a, self.b, self.c = Tally(), Tally(), Box(5)
        self.current = self.a
    def swap(self):
        self.current = self.b if self.current is self.a else self.a
        return self.current.add() * (2 if self.current is self.a else 3)

class Warming:
    def __init__(self):
        self.scale, self.left = (lambda x: x), True
    def go(self):
        result = self.scale(1)
        self.scale = lambda x: x + result
        return result
    def once(self):
        return self.__dict__.pop("left", False)
"""

# How a value is put in a place, and how it is found there again.
HOLDERS = {
    "attribute": ("Box({})", "{}.value"),
    "private": ("Private({})", "{}()"),
    "slot": ("Slotted({})", "{}.value"),
    "namespace": ("types.SimpleNamespace(value={})", "{}.value"),
    "list": ("[{}]", "{}[0]"),
    "long_list": ("[*(Box(0) for _ in range(150)), {}]", "{}[-1]"),
    "tuple": ("({}, None)", "{}[0]"),
    "namedtuple": ("Pair(0, {})", "{}.second"),
    "deque": ("collections.deque([{}])", "{}[0]"),
    "dict": ("dict(key={})", "{}['key']"),
    "tuple_key": ("dict([((0, 1), {})])", "{}[0, 1]"),
    "enum_key": ("dict([(Split.TRAIN, {})])", "{}[Split.TRAIN]"),
    "own_list": ("Rows([{}])", "{}[0]"),
    "own_dict": ("Settings(key={})", "{}.key"),
    "user_dict": ("collections.UserDict(key={})", "{}['key']"),
    "closure": ("closure({})", "{}()"),
    "default": ("default({})", "{}()"),
    "decorated": ("decorated({})", "{}()"),
    "method": ("Box({}).get", "{}()"),
    "built_in_method": ("dict(key={}).get", "{}('key')"),
    "partial": ("functools.partial(lambda value: value, {})", "{}()"),
    "class": ("in_a_class({})", "{}.kept[0]"),
    "method_closure": ("in_a_method({})", "{}.get()"),
    "function": ("on_a_function({})", "{}.kept"),
    "tensor": ("on_a_tensor({})", "{}.kept"),
    "layer": ("Layer({})", "{}.held"),
}

# How a value is made, and an expression that changes it and returns a number.
VALUES = {
    "list": ("[0]", "(it.append(1), len(it))[1]"),
    "dict": ("collections.Counter()", "(it.update('a'), it['a'])[1]"),
    "array": ("np.zeros(2)", "np.add(it, 1, out=it)[0]"),
    "tensor": ("torch.zeros(2)", "it.add_(1)[0]"),
    "typed_array": ("array.array('i')", "(it.append(1), len(it))[1]"),
    "generator": ("random.Random(0)", "it.random()"),
    "counter": ("counter()", "it()"),
    "tally": ("Tally()", "it.add()"),
    "order": ("Queue()", "it.turn()"),
    "removal": ("Queue()", "it.take()"),
    "alias": ("Swapping()", "it.swap()"),
    "lambda": ("Warming()", "it.go()"),
    "deletion": ("Warming()", "it.once()"),
}

LOOPS = {
    "epochs": "for _ in run.epochs(2):\n        for _ in run.batches([1, 2]):",
    "steps": "for _ in run.steps(4):",
}


def script(holders, value, loop):
    made, change = VALUES[value]
    found = "kept"
    for name in holders:
        made = HOLDERS[name][0].format(made)
    for name in reversed(holders):
        found = HOLDERS[name][1].format(found)
    return f"""{PRELUDE}
def draw():
    it = {found}
    return float({change})

kept, result = {made}, []
with _enter({{}}) as run:
    {LOOPS[loop]}
            _fault()
            result.append(draw())
"""


def random_case(seed):
    rng = random.Random(seed)
    return rng.choices(list(HOLDERS), k=rng.randint(2, 7)), rng.choice(list(VALUES)), rng.choice(list(LOOPS))


def as_main(source):
    """Return a function that runs a script as `__main__`, and returns its `result`."""
    code = compile(source, "train.py", "exec")

    def train(enter, fault):
        module, before = types.ModuleType("__main__"), sys.modules["__main__"]
        vars(module).update(_enter=enter, _fault=fault)
        sys.modules["__main__"] = module
        try:
            exec(code, vars(module))
        finally:
            sys.modules["__main__"] = before
        return module.result

    return train
