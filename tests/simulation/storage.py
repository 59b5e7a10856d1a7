"""Fake storage, which checks that commits form one line and that none is forgotten."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from reknit.agent import protocol
from reknit.agent.controller.quorum import Ballot
from reknit.checkpoint.replication.reconcile import RepairPlan

REPLICAS = 2


class Commit(NamedTuple):
    number: int
    step: int
    shards: int


@dataclass
class Disk:
    ballot: Ballot | None = None
    manifest: Commit | None = None
    packs: set = field(default_factory=set)


class Storage:
    def __init__(self, hosts, is_shared):
        self.is_shared = is_shared
        self.disks = [Disk() for _ in range(hosts)]
        self.leases, self.newest, self.claimant, self.fenced = [], None, None, 0
        self.drained, self.is_directory_down = None, False
        """With a local tier: the directory's newest step."""

    def wipe(self, index):
        self.disks[index] = Disk()

    def survives_without(self, index):
        """Whether other disks have all of the newest commit, so that a wipe is within what is promised."""
        others = [disk for number, disk in enumerate(self.disks) if number != index]
        return self.is_shared or not self.newest or not _lacking(self.newest, others)

    def restore(self, generation, indexes):
        self.claimant = generation
        if not self.is_shared:
            disks = [self.disks[index] for index in indexes]
            assert _newest(disks) == self.newest, "A commit was lost."
            assert not (self.newest and _lacking(self.newest, disks)), "A commit is not whole."
        return self.newest

    def commit(self, generation, indexes, step):
        """Return the commit, or None if a later claim on the shared directory has fenced it off."""
        if self.is_shared and self.claimant is not generation:
            self.fenced += 1
            return None
        assert generation.base == self.newest, "Two generations commit."
        self.newest = commit = Commit(self.newest.number + 1 if self.newest else 1, step, len(indexes))
        for place, index in enumerate(indexes):
            shards = {(commit, (place - offset) % len(indexes)) for offset in range(REPLICAS)}
            self.disks[index].manifest, self.disks[index].packs = commit, shards
        return commit

    def reconcile(self, generation, keepers, donors, may_wait):
        kept, disks = [self.disks[n] for n in keepers], [self.disks[n] for n in (*keepers, *donors)]
        newest = _newest(disks)
        for disk in disks:
            disk.manifest = newest
        if newest and may_wait and _lacking(newest, disks):
            return protocol.Reconciled(generation, needs="an absent disk")
        for pack in _lacking(newest, kept) - _lacking(newest, disks) if newest else ():
            kept[pack[1] % len(kept)].packs.add(pack)
        return protocol.Reconciled(generation, [RepairPlan([], set())] * len(keepers))

    def repair(self, index, keepers):
        disks, own = [self.disks[n] for n in keepers], self.disks[index]
        held = [pack for disk in disks for pack in disk.packs if pack[0] == own.manifest]
        own.packs |= {pack for pack in held if held.count(pack) < REPLICAS}

    def take_lease(self, command, holder):
        if is_granted := command.number == len(self.leases) + 1:
            self.leases.append(protocol.Lease(command.number, holder, command.job_id))
        assert command.number <= len(self.leases), "A lease's number was skipped."
        return protocol.LeaseAnswer(command.generation, [protocol.Lease(), *self.leases][-1], is_granted)

    def update_lease(self, number, **changes):
        self.leases[number - 1] = msgspec.structs.replace(self.leases[number - 1], **changes)


def _newest(disks):
    return max(filter(None, (disk.manifest for disk in disks)), default=None)


def _lacking(commit, disks):
    return {(commit, shard) for shard in range(commit.shards)}.difference(*(disk.packs for disk in disks))
