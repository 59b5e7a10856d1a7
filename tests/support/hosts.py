"""Several agents on loopback. Each has a directory of its own, which stands for a private disk."""

import json

from support.checkpoints import files
from support.processes import SCRIPTS, free_port, wait_until

SECRET = "a-secret-that-nothing-may-show"
# For counter.py. A periodic save is skipped while another is in flight, so each step waits for that one.
EVERY_SAVE = ["--at", "each", "run._session._parts.saves.settle(fail_fast=False)"]
# Likewise, until the next host has a copy of the last step's snapshot.
EVERY_SNAPSHOT = [
    "--at",
    "each",
    "while run._session._parts.memory.store._rounds._verdict.name == 'PENDING': time.sleep(0.01)",
]
# It keeps the ranks together, as the gradients of a real job do.
IN_STEP = ["--at", "each", "run._session._parts.boundaries.is_any('sum gradients', lambda: True)"]
# Until it has resumed, so that the job cannot end before a signal has come.
SLOW_AT_FIRST = ["--at", "each", "run._session.resumed_step or step < 20 or time.sleep(0.2)"]
_SAY_SIZE = (
    "print('size', os.environ['WORLD_SIZE'], 'as', rank) if step == run._session.resumed_step + 1 else None"
)


def until(gate):
    """For counter.py: it takes steps until the gate exists, and says its size in each launch."""
    stop = f"run.stop() if os.path.exists('{gate}') else None"
    return ["--steps", 10**6, "--pause", 0.05, "--at", "each", _SAY_SIZE, "--at", "each", stop, *EVERY_SAVE]


def await_size(agents, size):
    return [int(agent.expect(rf"size {size} as (\d)")[1]) for agent in agents]


def has_deciding_vote(directory):
    ballots = [json.loads(each.read_text()) for each in directory.glob("jobs/ballot-" + "?" * 12)]
    return any(each["formed"] and each["formed"]["tiebreaker"] == each["voter"] for each in ballots)


class Hosts:
    def __init__(self, launch, folder):
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(6)]
        self.disks = [folder / f"disk{index}" for index in range(6)]
        self._launch = launch

    def reknit(self, index, before, after, among=(0, 1, 2)):
        hosts = ["--hosts", ",".join(self.addresses[each] for each in among)]
        return self._launch.reknit(
            *before, *hosts, "--host-index", among.index(index), *after, REKNIT_TOKEN=SECRET
        )

    def start(self, index, *arguments, among=(0, 1, 2), flags=()):
        command = ["--dir", self.disks[index], *flags, SCRIPTS / "counter.py", *arguments]
        return self.reknit(index, ["run"], command, among)

    def start_all(self, *arguments, among=(0, 1, 2), flags=()):
        return [self.start(index, *arguments, among=among, flags=flags) for index in among]

    def train(self, *arguments, status=0, **options):
        return [agent.finish(status) for agent in self.start_all(*arguments, **options)]

    def ask(self, index, *command, status=0):
        return json.loads(self._launch.reknit(*command, self.disks[index], "--json").finish(status))

    def await_commit(self, among):
        """Until those disks all have a checkpoint that none of them had before."""

        def manifests():
            return [{each.name for each in self.disks[index].glob("manifests/*.json")} for index in among]

        old = set().union(*manifests())
        wait_until(lambda: set.intersection(*manifests()) - old)

    def copies(self, among=(0, 1, 2)):
        names = [pack.name for index in among for pack in files(self.disks[index], "packs")]
        return {names.count(name) for name in names}

    def task(self, cluster, role, index, *command):
        """By hand, with a `TF_CONFIG`. `cluster` gives each role's hosts by number."""
        addresses = {name: [self.addresses[each] for each in own] for name, own in cluster.items()}
        config = json.dumps({"cluster": addresses, "task": {"type": role, "index": index}})
        directory = self.disks[cluster[role][index]]
        return self._launch.run("--dir", directory, *command, TF_CONFIG=config, REKNIT_TOKEN=SECRET)
