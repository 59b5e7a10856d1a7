"""Writes a PyTorch dataset and its loader."""

from dataclasses import dataclass

from generated.source import block, either, lines

IMPORTS = lines(
    """
    import contextlib, copy, itertools, math, os, random
    import numpy as np
    import torch
    from torch import nn
    from torch.utils import data
    from generated import probe as _probe
    """,
    either("from generated.order import InOrder", "import reknit"),
    'RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])',
)

DATA_LOADERS = {
    "plain": 2,
    "shuffled": 5,
    "generator": 2,
    "distributed": 3,
    "weighted": 1,
    "subset": 1,
    "buckets": 1,
    "epoch_sampler": 1,
    "stream": 2,
}
_NOISE = {
    "none": "0",
    "torch": "torch.randn(8) / 10",
    "numpy": "np.random.normal() / 10",
    "python": "random.random() / 10",
    "own": "self.rng.normal() / 10",
}
_CLASSES = {
    "buckets": """
        class Buckets(data.Sampler):
            def __init__(self, count, size):
                self.batches = [list(range(at, at + size)) for at in range(0, count - size + 1, size)]
            def __len__(self):
                return len(self.batches)
            def __iter__(self):
                yield from random.sample(self.batches, len(self.batches))
        """,
    "epoch_sampler": """
        class ByEpoch(data.Sampler):
            def __init__(self, count):
                self.count, self.epoch = count, 0
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __len__(self):
                return self.count
            def __iter__(self):
                return iter(np.random.default_rng(self.epoch).permutation(self.count).tolist())
        """,
    "stream": """
        class Stream(data.IterableDataset):
            def __init__(self, samples, shuffle):
                self.samples, self.shuffle = samples, shuffle
            def __iter__(self):
                worker = data.get_worker_info()
                order = list(range(len(self.samples)))
                order = order[worker.id :: worker.num_workers] if worker else order
                if self.shuffle:
                    random.shuffle(order)
                for index in order:
                    yield self.samples[index]
        """,
    "function": """
        def batches_of(samples, size):
            for indices in torch.randperm(len(samples)).split(size):
                yield data.default_collate([samples[index] for index in indices])
        """,
}
_SHARED = {
    "self.rng.normal()": "shared.normal()",
    "random.sample(self.batches, len(self.batches))": "shared.permutation(self.batches).tolist()",
    "random.shuffle(order)": "shared.shuffle(order)",
    "torch.randperm(len(samples))": "torch.from_numpy(shared.permutation(len(samples)))",
}
"""How the same code draws from a generator that is a variable of the script."""


@dataclass
class Data:
    kind: str
    definitions: str
    """Classes and functions, and then `samples` and `held_out`."""
    plain: str
    with_reknit: str
    """The loader, as an expression in each form."""
    batches: int
    """How many an epoch has, at most."""

    def assigned(self, prefix):
        if self.plain == self.with_reknit:
            return prefix + self.plain
        return either(prefix + self.plain, prefix + self.with_reknit)

    @property
    def has_set_epoch(self):
        return self.kind in ("distributed", "epoch_sampler")


def write(script, choices, kinds, *, is_endless=False, may_own_generator=True):
    kind = choices.pick("loader", **kinds)
    count, size = choices.pick("samples", 16, 18, 22, 24) * script.ranks, choices.pick("batch size", 3, 4, 5)
    noises = {"none": 3, "torch": 2, "numpy": 1, "python": 1, "own": may_own_generator}
    # Batches seeds each sample by a rule of its own, which a plain script cannot follow.
    noise = "none" if kind == "batches" else choices.pick("augmentation", **noises)
    is_shared = may_own_generator and choices.chance("the script's generator", 0.25)
    definitions = lines(
        is_shared and "shared = np.random.default_rng(7)",
        block(
            "class Samples(data.Dataset):",
            block(
                "def __init__(self, count, seed):",
                "self.rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))",
                noise == "own" and "self.rng = np.random.default_rng(seed)",
            ),
            f"""
            def __len__(self):
                return len(self.rows)
            def __getitem__(self, index):
                row = self.rows[index]
                return {{"ids": int(index), "x": row + {_NOISE[noise]}, "y": row.flip(0).tanh()}}
            """,
        ),
        _CLASSES.get(kind),
        kind == "stateful" and "from torchdata.stateful_dataloader import StatefulDataLoader",
        kind in ("batches", "records")
        and """
        def load(indices):
            return data.default_collate([samples[int(index)] for index in indices])
        """,
        f"samples, held_out = Samples({count}, 1), Samples(6, 2)",
    )
    for usual, of_script in _SHARED.items() if is_shared else ():
        definitions = definitions.replace(usual, of_script)
    if kind in ("batches", "records"):
        forms = _resumable(script, choices, kind, count, size * script.ranks, is_endless)
    else:
        forms = [_loader(choices, kind, count, size)] * 2
    is_divided = kind in ("batches", "records", "distributed")
    return Data(kind, definitions, *forms, -(-count // (size * (script.ranks if is_divided else 1))))


def _workers(choices):
    return choices.pick("workers", 0, 0, 0, 0, 0, 1, 2, 2)


def _loader(choices, kind, count, size):
    if kind == "function":
        return f"batches_of(samples, {size})"
    if kind == "list":
        return f"list(data.DataLoader(samples, {size}))"
    arguments = {
        "plain": f"samples, {size}",
        "shuffled": f"samples, {size}, shuffle=True",
        "generator": f"samples, {size}, shuffle=True, generator=torch.Generator().manual_seed(3)",
        "distributed": f"samples, {size}, sampler=data.DistributedSampler(samples, RANKS, RANK)",
        "weighted": f"samples, {size}, sampler=data.WeightedRandomSampler(range(1, {count + 1}), {count})",
        "subset": f"samples, {size}, sampler=data.SubsetRandomSampler(range({count}))",
        "buckets": f"samples, batch_sampler=Buckets({count}, {size})",
        "epoch_sampler": f"samples, {size}, sampler=ByEpoch({count})",
        "stream": f"Stream(samples, {kind == 'stream' and choices.chance('shuffle', 0.5)}), {size}",
        "stateful": f"samples, {size}, shuffle={kind == 'stateful' and choices.chance('shuffle', 0.7)}",
    }[kind]
    if kind != "buckets" and choices.chance("drop_last", 0.25):
        arguments += ", drop_last=True"
    if workers := _workers(choices):
        arguments += f", num_workers={workers}, persistent_workers={choices.chance('persistent', 0.4)}"
    return f"{'StatefulDataLoader' if kind == 'stateful' else 'data.DataLoader'}({arguments})"


def _resumable(script, choices, kind, count, size, is_endless):
    last_batch = choices.pick("last_batch", "drop", "carry" if is_endless else "short")
    options = f"global_batch_size={size}, shuffle={choices.chance('shuffle', 0.7)}, last_batch={last_batch!r}"
    options += "" if is_endless else ", epochs=1"
    if kind == "batches":
        own = f"reknit.torch.Batches(samples, {options}, num_workers={_workers(choices)})"
        return f"InOrder({count}, load, {options})", own
    script.files["rows.txt"] = "".join(f"{index}\n" for index in range(count))
    return f"InOrder({count}, list, {options})", f'reknit.Records("rows.txt", {options}, index_dir="index")'
