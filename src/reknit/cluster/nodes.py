"""The hosts that a job lists, which of them this is, and the secret that they share."""

import os
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property

from reknit import units
from reknit.errors import ConfigError
from reknit.net import addresses
from reknit.net.channel import Endpoint
from reknit.net.deadline import LAST_CALL
from reknit.net.tasks import Cluster, Task, split_address
from reknit.text import printable

TOKEN = "REKNIT_TOKEN"
MOST_HOSTS = 4096

NodeId = str
"""A host's address in `--hosts`. It stays when the host's agent is replaced, or its ranks change."""
_ONLY_NODE: NodeId = "localhost"


@dataclass(frozen=True)
class EtcdServer:
    address: Task
    prefix: str
    protocol: str = "http"
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class MeetingPoint:
    """What a torchrun command line says of a job's hosts. The rest is learnt at the first of them."""

    first: Task
    size: int
    rank: int | None = None
    """This host's place, or None if any will do."""
    run_id: str = "none"
    own_host: str | None = None
    """Where the others reach this host, if not at the address from which it calls."""
    may_lead: bool = True
    last_call: float = LAST_CALL
    etcd: EtcdServer | None = None
    """Where to learn `first`, which until then is that server's address."""

    @property
    def terms(self) -> dict[str, str]:
        """What the hosts of one job agree on."""
        return {"--nnodes": str(self.size), "--rdzv-id": printable(self.run_id)}


@dataclass(frozen=True)
class NodeList:
    hosts: tuple[Task, ...] = ()
    """Empty for a job of one host, which has no address and makes up its own secret."""
    index: int = 0
    secret: str = field(default_factory=secrets.token_hex, repr=False)
    roles: tuple[str, ...] = ()
    """Each host's role, if they come from `TF_CONFIG`."""
    meeting: MeetingPoint | None = None
    """Where the hosts were learnt, if they were not listed."""
    own_address: Task | None = None
    """Where this host is after a meeting. A replacement may be elsewhere than its id says."""
    relocated: dict[NodeId, Task] = field(default_factory=dict, compare=False)
    """Where hosts have been heard of since the meeting. The agent adds to it."""

    @property
    def size(self) -> int:
        return max(1, len(self.hosts))

    @cached_property
    def ids(self) -> list[NodeId]:
        return [host.address for host in self.hosts] or [_ONLY_NODE]

    @property
    def own_id(self) -> NodeId:
        return self.ids[self.index]

    @property
    def is_lone_evaluator(self) -> bool:
        """Whether this job only scores the checkpoints of another."""
        return self.roles == ("evaluator",)

    @property
    def me(self) -> Task:
        return self.own_address or self.hosts[self.index]

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.hosts, self.me if self.hosts else None)

    @property
    def listening_ip(self) -> str | None:
        """The address to listen at, or None for every interface."""
        return addresses.loopback_ip(self.me.host)

    def task(self, node: NodeId) -> Task:
        """Return a host as messages name it. One in a place that was open goes by its own address."""
        listed = self.hosts[self._indexes[node]]
        return self.relocated.get(node, listed) if is_placeholder(listed) else listed

    def role_of(self, node: NodeId) -> str:
        return self.roles[self._indexes[node]] if self.roles else "worker"

    @cached_property
    def _indexes(self) -> dict[NodeId, int]:
        return {node: index for index, node in enumerate(self.ids)}

    def endpoint(self, node: NodeId) -> Endpoint:
        task = self.task(node)
        return Endpoint(task.host, task.port, self.secret)


def placeholder(position: int, port: int) -> Task:
    """Return what stands in the list for a host that had not come when the job started."""
    return Task("host", position, f"node-{position}.invalid", port)


def is_placeholder(task: Task) -> bool:
    return task == placeholder(task.position, task.port)


def parse_hosts(text: str, what: str) -> tuple[Task, ...]:
    addresses = text.replace(",", " ").split()
    if not 0 < len(addresses) <= MOST_HOSTS:
        raise ConfigError(f"{what} must list 1 to {MOST_HOSTS:,} addresses, as in a:7700,b:7700.")
    hosts: dict[tuple[str, int], Task] = {}
    for index, address in enumerate(addresses):
        try:
            place = split_address(address)
        except ValueError as error:
            raise ConfigError(f"{what}: {error}") from None
        if place in hosts:
            raise ConfigError(f"{what} lists {address} twice. Give each host an address of its own.")
        hosts[place] = Task("host", index, *place)
    return tuple(hosts.values())


def node_list_for(cluster: Cluster) -> NodeList:
    """Return the hosts that a `TF_CONFIG` stands for: each of its tasks has an agent."""
    tasks = [
        *cluster.trainers,
        *cluster.servers,
        *(task for task in cluster.tasks if task.role == "evaluator"),
    ]
    if cluster.me is None:
        return NodeList(roles=("evaluator",) if cluster.is_evaluator else ())
    hosts = tuple(Task("host", index, task.host, task.port) for index, task in enumerate(tasks))
    return replace(make_node_list(hosts, tasks.index(cluster.me)), roles=tuple(task.role for task in tasks))


def make_node_list(hosts: tuple[Task, ...], index: int | None) -> NodeList:
    if index is not None and index >= max(1, len(hosts)):
        listed = f"with {units.count(len(hosts), 'host')} it goes from 0 to {len(hosts) - 1}"
        raise ConfigError(f"--host-index is {index}, but {listed if hosts else '--hosts is not given'}.")
    if len(hosts) <= 1:
        return NodeList()
    secret = take_secret()
    return NodeList(hosts, _own_index(hosts) if index is None else index, secret)


def take_secret() -> str:
    """Remove the secret from the environment and return it, so that no worker inherits it and prints it."""
    if not (secret := os.environ.pop(TOKEN, "").strip()):
        raise ConfigError(
            f"A job on several hosts needs a secret. Set {TOKEN} to the same random text on each host. "
            "`openssl rand -hex 32` makes one."
        )
    return secret


def is_this_machine(host: str) -> bool:
    return any(addresses.loopback_ip(ip) or addresses.interface_of(ip) for ip in addresses.ips(host))


def _own_index(hosts: tuple[Task, ...]) -> int:
    own = [task.position for task in hosts if is_this_machine(task.host)]
    if len(own) != 1:
        raise ConfigError(
            f"{len(own) or 'None'} of the hosts' addresses are this machine's. "
            "Say which host this is with `host_index` in a job file or --host-index, counting from 0."
        )
    return own[0]
