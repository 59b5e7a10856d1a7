"""Has the hosts agree on who has a say in the next generation, and checks that enough of those are here."""

from collections.abc import Container

from msgspec.structs import replace

from reknit.agent import protocol
from reknit.agent.controller.effects import Outbox
from reknit.agent.controller.quorum import Ballot, Electorate, merged
from reknit.cluster.nodes import NodeId


class Voting:
    def __init__(self, out: Outbox, abstaining: Container[NodeId]) -> None:
        """`abstaining` has the hosts that cannot store a vote."""
        self._abstaining = abstaining
        self._out = out
        self._ballots: dict[NodeId, Ballot] = {}
        self._proposal: Electorate | None = None
        self.awaited: set[NodeId] = set()

    @property
    def known(self) -> Ballot:
        return merged(self._ballots.values())

    def add(self, node: NodeId, ballot: Ballot) -> None:
        self._ballots[node] = ballot

    def remove(self, node: NodeId) -> None:
        del self._ballots[node]
        if node in self.awaited:
            self.cancel()

    def cancel(self) -> None:
        self._proposal, self.awaited = None, set()

    def outvoted_by(self, *, counts_disks: bool = False) -> list[NodeId]:
        """Return the hosts that may have gone on without those that are here, or whose disks are."""
        ballots = [each for node, each in self._ballots.items() if node not in self._abstaining]
        voters = {each.voter for each in ballots}
        if counts_disks:
            voters.update(*(each.others_on_disk for each in ballots))
        lost = next((each for each in self.known.electorates if not each.has_quorum(voters)), None)
        return [node for voter, node in lost.trainers.items() if voter not in voters] if lost else []

    def propose(self, trainers: list[NodeId], waiting: list[NodeId]) -> None:
        """Have every host that is here store the proposal, those that leave too."""
        known, voter = self.known, {node: each.voter for node, each in self._ballots.items()}
        number = 1 + max((each.number for each in known.electorates), default=0)
        self._proposal = Electorate(number, {voter[n]: n for n in trainers}, voter[[*waiting, *trainers][0]])
        self.awaited = {node for node in self._ballots if node not in self._abstaining}
        self._tell(protocol.Vote(known.formed, [*known.proposed, self._proposal]), sorted(self.awaited))

    def on_voted(self, node: NodeId, voted: protocol.Voted) -> bool:
        """Return whether this was the last vote that the proposal needed."""
        if not (proposal := self._proposal) or voted.number != proposal.number or voted.problem:
            return False
        self.awaited.discard(node)
        if not self.awaited:
            self.cancel()
            # A host that has come since the proposal may know of a later one.
            self._tell(
                protocol.Vote(proposal, []), [n for n, e in self._ballots.items() if proposal in e.proposed]
            )
        return not self._proposal

    def renew_tiebreaker(self, trainers: list[NodeId], waiting: list[NodeId]) -> None:
        """Give the deciding vote to a host that waits, so that two that train can survive either's loss."""
        formed, voters = self.known.formed, {self._ballots[node].voter for node in waiting or trainers[:1]}
        if formed and formed.tiebreaker not in voters and not self._proposal and not self.outvoted_by():
            self.propose(trainers, waiting)

    def _tell(self, vote: protocol.Vote, nodes: list[NodeId]) -> None:
        for node in nodes:
            self._ballots[node] = replace(self._ballots[node], formed=vote.formed, proposed=vote.proposed)
        self._out.send(vote, nodes)
