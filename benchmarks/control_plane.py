"""The control plane with 16, 64 and 256 agents on this machine: a launch, an agreement and a restart."""

import json
import multiprocessing
import os
import resource
import secrets
import signal
import statistics
import threading
import time
import traceback
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from select import poll
from types import SimpleNamespace
from unittest import mock

from benchmarks.common import ROUNDS, scratch
from reknit.agent import protocol
from reknit.agent.main import run_agent
from reknit.agent.process.environment import context_of, environment_of
from reknit.agent.process.manager import HEARTBEAT_EVERY
from reknit.cluster.group import ControlGroup, RoundType
from reknit.cluster.kvstore import RemoteKVStore
from reknit.cluster.nodes import NodeList, parse_hosts
from reknit.config.job import Job
from reknit.errors import PeerError
from reknit.events import types
from reknit.ipc.progress import Progress
from reknit.net.addresses import free_ports
from reknit.net.server import on_network_thread
from reknit.threads import spawn
from reknit.worker.consensus import StepConsensus, StepRequests

SIZES = [int(each) for each in os.environ.get("BENCH_AGENTS", "16,64,256").split(",")]
AGENTS_IN_A_PROCESS = 16
USUAL_OPEN_FILES = 1024
LATE_BY = 3.0
TIMEOUT = 120
BARRIER = RoundType(None, None)
WHAT_IS_REAL = f"""\
Real: each agent's loop, controller, handshakes, heartbeats and services, on loopback sockets, with a shared
  directory and an event log; each rank's context and environment, its connections, rounds and step agreement.
Not real: a worker is a thread that trains nothing, so no time includes starting Python or a framework.
  The leader has a process of its own, and the others share one for each {AGENTS_IN_A_PROCESS}.
  All share {len(os.sched_getaffinity(0))} cores, so only the leader's processor time is what a cluster has.
"""


class ThreadWorkers:
    """Stands in for `ProcessManager`, which needs a process to itself for its signals and its children."""

    is_warming = False
    leftovers = SimpleNamespace(are_exiting=False, give_up=list)

    def __init__(self, spec, console, log_dir, wakeup_fd):
        self._spec, self._marks = spec, log_dir / "marks"
        self._alive, self._events, self._next_heartbeat = {}, deque(), 0.0
        self._wakeup_fd, self._poll = wakeup_fd, poll()
        self._poll.register(wakeup_fd, 1)

    def start(self, start, services):
        spec = replace(self._spec, ranks=start.membership.ranks)
        for rank in spec.own_ranks:
            environment_of(spec, rank, start)
            self._alive[rank] = context = context_of(spec, rank, start, services)
            spawn("working", lambda context=context: self._work(context))
        return [protocol.Started(dict.fromkeys(spec.own_ranks, os.getpid()), is_warm=False)]

    def poll(self, timeout):
        self._poll.poll(1000 * max(0, min(timeout, self._next_heartbeat - time.monotonic())))
        events = [self._events.popleft() for _ in range(len(self._events))]
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_EVERY
            status = protocol.WorkerStatus(Progress(heartbeats=int(now)))
            events.append(protocol.Heartbeat(dict.fromkeys(list(self._alive), status)))
        return events

    def kill(self, ranks):
        for rank in ranks:
            self._exit(self._alive.get(rank), -signal.SIGKILL)

    def imports(self):
        return protocol.Imports([], [])

    def clear(self):
        self._alive.clear()

    def warm_up(self, ranks):
        pass

    mute = close = lambda self: None

    def _report(self, context, event):
        if context and self._alive.get(context.rank) is context:
            event.rank = context.rank
            self._events.append(event)
            os.eventfd_write(self._wakeup_fd, 1)
            return True
        return False

    def _exit(self, context, status):
        if self._report(context, protocol.Exited(status)):
            self._alive.pop(context.rank, None)

    def _mark(self, context, name, **more):
        if context.rank == 0:
            mark = {"name": name, "at": time.monotonic(), "cpu": time.process_time()}
            with self._marks.open("a") as file:
                print(json.dumps(mark | more), file=file)

    def _work(self, context):
        """Meet and agree on steps, until the last rank dies. After the restart, meet and end."""
        store = RemoteKVStore(context.kvstore, "the agent")
        group = ControlGroup(store, context.rank, context.world_size, "bench")

        def meet():
            group.gather_broadcast(BARRIER, "meet", lambda: None, lambda reports: None, TIMEOUT)

        with suppress(PeerError):  # The generation has ended.
            self._report(context, types.Entered(protocol.JOB_DIRECTORY))
            meet()
            self._mark(context, "restarted" if context.restarts else "launched", size=group.size)
            self._report(context, types.Resumed(None, 0.0))
            self._report(context, types.Stepping(1))
            if context.restarts:
                self._report(context, types.Left(ROUNDS, "done"))
                self._exit(context, 0)
                return
            consensus, waits = StepConsensus(group.subchannel("steps"), 0, iter(()), TIMEOUT), []
            for step in range(1, ROUNDS + 1):
                meet()
                if group.is_chief:
                    began = time.monotonic()
                    consensus.request(StepRequests(save=True))
                    assert consensus.at_step_boundary(step).save
                    waits.append(time.monotonic() - began)
                meet()  # In place of the step's collective.
                assert group.is_chief or consensus.at_step_boundary(step).save
            meet()
            self._mark(context, "agreed", waits=waits)
            if context.rank == group.size - 1:
                self._exit(context, -signal.SIGKILL)


def host_agents(job, indexes, secret, start, delay):
    """Run some agents in this process, and exit with the worst of their statuses."""
    screen = os.open(f"{job.log_dir}/screen-{indexes[0]}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for fd in 1, 2:
        os.dup2(screen, fd)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, USUAL_OPEN_FILES * len(indexes)), hard))

    def run(index):
        try:
            nodes = NodeList(job.hosts, index, secret)
            statuses.append(run_agent(job, nodes, "", [], lambda say: None)[0])
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)

    statuses, agents = [], [threading.Thread(target=run, args=[index]) for index in indexes]
    on_network_thread(lambda: None)  # It is started once, for all these agents.
    start.wait(TIMEOUT)
    time.sleep(delay)
    if indexes == [0]:
        with open(f"{job.log_dir}/marks", "a") as file:
            print(
                json.dumps({"name": "began", "at": time.monotonic(), "cpu": time.process_time()}), file=file
            )
    with mock.patch("reknit.agent.node.agent.ProcessManager", ThreadWorkers):
        for agent in agents:
            agent.start()
        for agent in agents:
            agent.join()
    with open(f"{job.log_dir}/memory", "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=file)
    os._exit(max(statuses))


def run_job(folder, size, *, is_elastic):
    """Return rank 0's marks by name, and the peak memory of all processes in MB."""
    (logs := folder / "logs").mkdir(parents=True)
    hosts = parse_hosts(",".join(f"127.0.0.1:{port}" for port in free_ports(size, reserved=size)), "hosts")
    job = Job("train.py", dir=str(folder), hosts=hosts, log_dir=str(logs), join_timeout=TIMEOUT)
    job = replace(job, min_hosts=size - 1 if is_elastic else None)
    rest, secret = list(range(1, size)), secrets.token_hex()
    shares = [[0], *(rest[at : at + AGENTS_IN_A_PROCESS] for at in range(0, len(rest), AGENTS_IN_A_PROCESS))]
    forks = multiprocessing.get_context("fork")
    start, deadline = forks.Barrier(len(shares)), time.monotonic() + TIMEOUT
    with ExitStack() as running:
        processes = []
        for share in shares:
            delay = LATE_BY if is_elastic and share == [0] else 0
            processes.append(forks.Process(target=host_agents, args=(job, share, secret, start, delay)))
            processes[-1].start()
            running.callback(processes[-1].kill)
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in processes]
    screens = "\n".join((logs / f"screen-{share[0]}").read_text()[-2000:] for share in shares[:2])
    assert set(statuses) == {0}, f"The agents' processes ended with {statuses}:\n{screens}"
    assert "Done after 1 restart." in screens, screens
    marks = {mark["name"]: mark for mark in map(json.loads, (logs / "marks").read_text().splitlines())}
    assert marks["launched"]["size"] == marks["restarted"]["size"] == size, screens
    return marks, sum(map(int, (logs / "memory").read_text().split())) * 1024 / 1e6


def between(marks, first, last):
    seconds, cpu = (marks[last][key] - marks[first][key] for key in ("at", "cpu"))
    return f"{seconds:7.2f} s" + (f" ({cpu:5.2f} s)" if cpu >= 0 else " " * 10)


def main():
    print(WHAT_IS_REAL)
    print("A launch lasts from the first host's start, and a restart from a rank's death, until all ranks")
    print("have met. In brackets is the processor time of the first host. An agreement is rank 0's wait for")
    print(f"the step at which all save. In the elastic job, the first host is {LATE_BY:g} s late.\n")
    print(
        f"{'agents':>6} {'job':8} {'launch':>19} {'agreement':>10} {'restart':>19} {'memory':>8}", flush=True
    )
    for size in SIZES:
        for kind in "fixed", "elastic":
            with scratch() as root:
                marks, memory = run_job(root / "run", size, is_elastic=kind == "elastic")
            launch, restart = between(marks, "began", "launched"), between(marks, "agreed", "restarted")
            agreement = statistics.median(marks["agreed"]["waits"]) * 1000
            print(f"{size:6} {kind:8} {launch} {agreement:7.1f} ms {restart} {memory:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
