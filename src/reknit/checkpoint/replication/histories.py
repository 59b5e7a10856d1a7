"""Compares the claims of disks that were apart, to tell whether they still hold one run."""

from collections.abc import Sequence
from typing import NamedTuple

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.repository.retention import Summary
from reknit.errors import ConfigError
from reknit.storage import Store
from reknit.threads import map_all

_AT_ONCE = 16


class StaleRollback(NamedTuple):
    """Rollbacks on one disk, which did not know what the run had done on the others."""

    disk: int
    commits: list[Commit]

    @property
    def objects(self) -> list[str]:
        """Its keys, in the order in which to delete them. A rollback has no shards or packs of its own."""
        return [
            key
            for each in reversed(self.commits)
            for key in (each.key, keys.index_key(each.attempt), keys.attempt_key(each.attempt))
        ]

    def describe(self, hosts: Sequence[str]) -> str:
        return (
            f"The rollback to step {self.commits[-1].step} on {hosts[self.disk]} does not count, since "
            "the run was trained on or rolled back without that disk."
        )


def commits_on(disks: Sequence[Store]) -> list[list[Commit]]:
    return map_all(lambda disk: Repository(disk).commits(), disks, threads=_AT_ONCE)


def compare(disks: Sequence[Store], hosts: Sequence[str]) -> list[StaleRollback]:
    """Return the rollbacks that must go for the disks to hold one run.

    Raise if the disks trained apart, since they then use the same names for different bytes.
    """
    commits, stale = commits_on(disks), []
    for attempt in sorted({commit.attempt for each in commits for commit in each}):
        involved = [index for index, each in enumerate(commits) if each and each[-1].attempt >= attempt]
        claims = fencing.nonces([disks[index] for index in involved], attempt)
        nonces = {index: nonce for index, nonce in zip(involved, claims, strict=True) if nonce}
        if len(set(nonces.values())) < 2:
            continue
        since = {index: [each for each in commits[index] if each.attempt >= attempt] for index in nonces}
        rollbacks = {i: last for i in nonces if (last := _last_if_only_rollbacks(disks[i], since[i]))}
        trained = {nonce: hosts[index] for index, nonce in nonces.items() if index not in rollbacks}
        # Training wins, since it may be the later of the two, and only it has something to lose.
        valid = trained.keys() or {nonces[max(rollbacks, key=lambda index: rollbacks[index].time)]}
        for index in rollbacks:
            if nonces[index] not in valid:
                stale.append(StaleRollback(index, since[index]))
                del commits[index][-len(since[index]) :]
        if len(trained) > 1 and any(commit.attempt == attempt for each in commits for commit in each):
            one, other, *_ = trained.values()
            raise ConfigError(
                f"{one} and {other} hold checkpoints of runs that went on apart, which cannot be mixed. "
                "Move the directory away on the hosts whose run you do not want."
            )
    return stale


def problems_of_reading(disks: Sequence[Store], hosts: Sequence[str]) -> list[str]:
    """Return why the disks cannot be read as one run. Unlike a launch, a reader cannot drop a rollback."""
    return [
        f"{stale.describe(hosts)} Delete {', '.join(stale.objects)} there." for stale in compare(disks, hosts)
    ]


def _last_if_only_rollbacks(disk: Store, commits: list[Commit]) -> Summary | None:
    repository = Repository(disk)
    for commit in commits:
        if not any(each.notes.copy_of for each in repository.summaries([commit])):
            return None
    return repository.summaries(commits)[-1]
