"""Matches a checkpoint with a state, and finds every mismatch before anything is changed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from reknit import units
from reknit.checkpoint.format import variants
from reknit.checkpoint.format.manifest import Item, Manifest, digest
from reknit.checkpoint.restore.reader import Reader
from reknit.checkpoint.restore.selection import Report, Selection
from reknit.errors import StateError
from reknit.state import values
from reknit.state.generators import Generator
from reknit.state.holder import Holder
from reknit.state.inventory import Inventory, is_runs_own
from reknit.state.plain import Plain
from reknit.state.tensor import Tensor
from reknit.state.values import Json

_KINDS = {"plain": "a plain value", "object": "an object", "iterator": "an iterator"}


class LoadPlan:
    """Construction reads the checkpoint's values and changes nothing. Then fill `targets`, then `apply`."""

    def __init__(
        self,
        manifest: Manifest,
        reader: Reader,
        inventory: Inventory,
        selection: Selection,
        rank: int,
        size: int,
        variants_of: variants.VariantsOf | None = None,
    ) -> None:
        """Give `variants_of` if the manifest does not have the items of all ranks."""
        self._variants_of = variants_of or (lambda name: manifest.items.get(name, []))
        self.targets: dict[int, tuple[Item, Tensor]] = {}
        self.warnings: list[str] = []
        self.left_to_others: set[str] = set()
        """Tensors that only some ranks saved, and that this one has no place for."""
        self._manifest = manifest
        self._inventory = inventory
        self._selection = selection
        self._rank = rank
        self._size = size
        self._is_resized = size != manifest.world_size
        self._problems: list[str] = []
        self._steps: list[Callable[[], object]] = []
        self._loaded: list[str] = []
        self._origins: dict[str, str] = {}
        self._saved = self._own_variants()

        inventory.rename = selection.renamed
        selection.check_used([*manifest.items, *manifest.partial], [*inventory.tensors, *inventory.holders])
        # Choosing a tensor inside an object, such as one slot, chooses the object too.
        owners = {
            i.owner and selection.renamed(i.owner) for n, i in self._saved.items() if selection.wants(n)
        }
        wanted = {n: i for n, i in self._saved.items() if selection.wants(n) or n in owners}
        decoded = reader.values({name: item for name, item in wanted.items() if item.kind != "tensor"})
        for name, make in inventory.unshaped.items():
            if (item := wanted.get(name)) and item.kind == "tensor":
                inventory.tensors[name] = make(item.dtype, item.shape)
        for name, tensor in inventory.tensors.items():
            self._match_tensor(name, tensor)
        for name, holder in inventory.holders.items():
            if selection.wants(name) or name in owners:
                saved = decoded.get(name)
                if holder.takes_all_ranks and name in wanted:
                    items = self._variants_of(self._origins[name]) if self._is_resized else [wanted[name]]
                    saved = list(reader.values({str(n): each for n, each in enumerate(items)}).values())
                self._match_holder(name, holder, saved)
        self._match_the_rest(wanted, decoded)
        self._unlike_ranks = [
            name for name in self._loaded if self._is_resized and self._needs_all_ranks(name)
        ]

    def check(self, where: str) -> None:
        if self._unlike_ranks:
            raise cannot_resize(self._manifest, where, self._size, self._unlike_ranks, "differ between them")
        if self._problems:
            raise StateError(
                f"The state does not match step {self._manifest.step} in {where}:"
                f"{units.bullets(self._problems)}\n"
                "Nothing was changed. Use another directory, or restore a part with `only`, `skip` or "
                "`rename`. Under `Run`, that takes a new directory, and this one as `init_from`. "
                "If the script itself adds or renames them in training, do that before it enters `Run`."
            )

    def generator_states(self) -> dict[str, str]:
        """Return the generators' states, for the ranks to see whether theirs are meant to differ."""
        if not (self._is_resized and self._manifest.world_size == 1):
            return {}
        return {
            name: digest(msgspec.json.encode(each.dump()[0])) for name, each in self._generators().items()
        }

    def apply(self, unlike_first_rank: set[str]) -> Report:
        for step in (*self._inventory.after_restore, *self._steps):
            step()
        reseeded = self._generators() if self._is_resized and self._rank else {}
        for name, generator in reseeded.items():
            saved = self._manifest.items[origin := self._origins[name]]
            if len(saved) > 1 or origin in self._manifest.varying or name in unlike_first_rank:
                lineage = [name, self._rank, [piece.hash for piece in saved[0].pieces]]
                generator.reseed(int(digest(msgspec.json.encode(lineage))[:7], 16))
        loaded = set(self._loaded)
        live = [*self._inventory.tensors, *self._inventory.holders]
        return Report(
            self._manifest.step,
            self._loaded,
            [name for name in live if name not in loaded and not is_runs_own(name)],
            [self._origins[name] for name in self._saved if name not in loaded and not is_runs_own(name)],
            {old: name for name, old in self._origins.items() if old != name and name in loaded},
        )

    def _own_variants(self) -> dict[str, Item]:
        saved = {}
        for old, items in self._manifest.items.items():
            own = (
                each for each in items if self._is_resized or each.ranks is None or self._rank in each.ranks
            )
            if item := next(own, None):
                name = self._selection.renamed(old)
                if name in saved and self._selection.wants(name):
                    self._problems.append(
                        f"{name}: both {self._origins[name]} and {old} would have this name"
                    )
                saved[name], self._origins[name] = item, old
        return saved

    def _match_tensor(self, name: str, tensor: Tensor) -> None:
        if not self._selection.wants(name):
            return
        item = self._saved.get(name)
        if item is None or (item.kind, item.dtype, item.shape) != ("tensor", tensor.dtype, tensor.shape):
            self._problems.append(
                f"{name}: {tensor.dtype}{list(tensor.shape)} in the state, {_describe(item)}"
            )
        elif not tensor.is_writable:
            self._problems.append(f"{name}: the array is read-only. Put a copy of it in the state")
        elif item.placement == "sharded" and self._size > 1 and not tensor.knows_its_layout:
            self._problems.append(f"{name}: it is sharded, so the object must create it before the restore")
        elif id(tensor) in self.targets and set(self.targets[id(tensor)][0].pieces) != set(item.pieces):
            self._problems.append(f"{name}: tied to another tensor in the state, but not in the checkpoint")
        else:
            self.targets[id(tensor)] = item, tensor
            self._loaded.append(name)

    def _match_holder(self, name: str, holder: Holder, saved: Json) -> None:
        item = self._saved.get(name)
        if item is None and is_runs_own(name):
            return
        if item is None and holder.kind == "plain":
            self.warnings.append(f"{name!r} is not in the checkpoint, and keeps its value.")
        elif item is None or item.kind != holder.kind:
            self._problems.append(
                f"{name}: {_KINDS.get(holder.kind, 'a generator')} in the state, {_describe(item)}"
            )
        elif item.kind == "iterator" and self._is_resized:
            ranks = units.count(self._manifest.world_size, "rank")
            self._problems.append(
                f"{name}: this iterator's position belongs to a job of {ranks}, and cannot be resharded. "
                f"Pass skip={name!r} to start it afresh"
            )
        else:
            try:
                load = holder.load(saved, lambda path: self._selection.wants(f"{name}/{path}"))
            except StateError as error:
                self._problems.append(f"{name}: {str(error).rstrip('.')}")
                return
            for path, tensor in load.tensors.items():
                self._match_tensor(f"{name}/{path}", tensor)
            self._steps.append(load.apply)
            self._loaded.append(name)

    def _match_the_rest(self, wanted: dict[str, Item], decoded: dict[str, Json]) -> None:
        """Deal with what the checkpoint has and the state lacks."""
        loaded = set(self._loaded)
        reported = {problem.partition(": ")[0] for problem in self._problems}
        for name, item in wanted.items():
            owner = item.owner and self._selection.renamed(item.owner)
            if name in loaded or name in reported or is_runs_own(name) or (owner and owner not in loaded):
                continue
            if self._is_resized and not variants.is_on_all_ranks(self._manifest, self._origins[name]):
                if item.kind == "tensor" and not self._selection.is_broadcast(name):
                    self.left_to_others.add(name)
                continue  # A key of some ranks only, and this one need not be among them.
            home = self._inventory.dicts.get(self._selection.renamed(item.home[0])) if item.home else None
            if item.home and home is not None:
                insert = functools.partial(home.__setitem__, values.decode(item.home[1]))
                self._match_holder(name, Plain(None, insert), decoded[name])
            else:
                self._problems.append(f"{name}: absent from the state, {_describe(item)}")

    def _needs_all_ranks(self, name: str) -> bool:
        if self._selection.is_broadcast(name):
            return False
        return variants.needs_all_ranks(self._origins[name], self._saved[name], self._variants_of)

    def _generators(self) -> dict[str, Generator]:
        holders = self._inventory.holders
        return {name: each for name in self._loaded if isinstance(each := holders.get(name), Generator)}


@contextmanager
def reshaped(
    inventory: Inventory,
    walk: Callable[[], Inventory],
    manifest: Manifest,
    selection: Selection,
    run: int | None,
) -> Iterator[Inventory]:
    """Give the state the form that training had given it, such as pruning's. An error takes that back.

    What the script has changed since an earlier `run` of its own is no work of training, and stays.
    """
    origin = manifest.notes.origin
    if not inventory.reshapers or (run is not None and origin and origin.run < run):
        yield inventory
        return
    saved = set(map(selection.renamed, manifest.items))
    wanted = set(filter(selection.wants, saved))
    with ExitStack() as undo:
        changes = [each(saved, wanted, undo) for each in inventory.reshapers]
        yield walk() if any(changes) else inventory
        undo.pop_all()


def cannot_resize(manifest: Manifest, where: str, size: int, names: list[str], problem: str) -> StateError:
    return StateError(
        f"Step {manifest.step} in {where} was saved by {units.count(manifest.world_size, 'rank')}, and "
        f"cannot be restored on {size}, because these tensors {problem}:{units.bullets(names)}\n"
        f"Nothing was changed. Run with {manifest.world_size} again. To change the size, hold shards as "
        "DTensors, which are resharded. If what rank 0 has will do for all ranks, name it in `broadcast`."
    )


def _describe(item: Item | None) -> str:
    if item is None:
        return "absent from the checkpoint"
    what = (
        f"{item.dtype}{list(item.shape)}" if item.kind == "tensor" else _KINDS.get(item.kind, "a generator")
    )
    return f"{what} in the checkpoint"
