"""The local tier's commits, as a worker sees them."""

from reknit.checkpoint.repository.pack_index import PackIndex
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.repository.retention import Summary


class TierRepository(Repository):
    """It has every manifest of the run, so `keep` needs no request to the directory.

    A pack that is absent here may be there. So only a restore, which reads both, can find damage.
    """

    def whole(self, summaries: list[Summary], pack_index: PackIndex) -> list[Summary]:
        return [each for each in summaries if each.commit not in self.damaged]

    def restorable(self) -> list[Summary]:
        return self.whole(self.summaries(self.commits()), PackIndex(self.store, {}))

    def check_is_here(self, summary: Summary) -> None:
        """Wait for no absent disk, since the directory is there for the loss of any number of hosts."""
