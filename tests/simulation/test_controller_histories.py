"""Random faults against the real controllers, with the invariants checked after each event."""

import random
import signal

from reknit.agent import protocol
from reknit.agent.controller import failures, reports
from reknit.agent.controller.effects import Send
from reknit.agent.controller.follower import FollowerState
from reknit.agent.controller.job import JobState
from reknit.agent.controller.rendezvous import RendezvousState
from reknit.agent.controller.worker_group import WorkerGroupState
from reknit.ipc.messages import Raised

from simulation import faults
from simulation.cluster import Cluster
from simulation.seeds import for_seeds

SHAPES = [
    {"hosts": 2},
    {"hosts": 3, "shares_disk": False},
    {"hosts": 2, "workers_per_host": 2, "evaluator": True},
    {"roles": ("chief", "worker", "evaluator")},
    {"roles": ("chief", "worker", "worker", "ps")},
    {"hosts": 2, "uses_run": False},
]


def every_wait_has_a_timer(agent, effects):
    controller = agent.controller.role
    if agent.status is not None or agent.timers:
        return
    if not agent.is_leading:  # A join has its own deadline, and a connection its heartbeats.
        assert controller.state is not FollowerState.DRAINING
    elif controller.state is JobState.RUNNING:  # The watchdog goes by the heartbeats.
        assert controller.group.state in (WorkerGroupState.RUNNING, WorkerGroupState.SCORING)
    elif controller.state not in (JobState.REPAIRING, JobState.FLUSHING):  # Storage has the deadlines.
        assert controller.state is JobState.RENDEZVOUS
        assert controller.rendezvous.state is RendezvousState.RECONCILING


def a_start_has_every_rank(agent, effects):
    for effect in effects:
        if isinstance(effect, Send) and isinstance(start := effect.message, protocol.Start):
            ranks, members = start.membership.ranks, start.membership.members
            assert all(members[each.node].ip for each in ranks.instances if each.role != "evaluator")


def the_budget_holds(agent, effects):
    for effect in effects:
        if isinstance(effect, reports.FailureSeen) and effect.restarts_used:
            assert effect.restarts_used <= agent.cluster.job.max_restarts


def success_means_the_last_step_is_committed(agent, effects):
    cluster = agent.cluster
    assert agent.status != 0 or cluster.committed == cluster.steps
    assert agent.status != 0 or not cluster.job.local_dir or cluster.storage.drained == cluster.steps


def make_cluster(seed, **settings):
    cluster = Cluster(seed, **random.Random(seed).choice(SHAPES) | settings)
    cluster.latency = cluster.random.choice([0.001, 0.1, 1.5])
    cluster.checks += [every_wait_has_a_timer, a_start_has_every_rank, the_budget_holds]
    cluster.checks += [success_means_the_last_step_is_committed]
    return cluster


def strike(cluster):
    chance, index = cluster.random, cluster.random.randrange(len(cluster.nodes))
    agent, seconds = cluster.agents[index], chance.choice([0.5, 3, 9, 30, 60])
    worker = chance.choice([each for each in agent.workers.values() if each.is_alive] or [None])
    kind = chance.choice(["worker"] * 4 + ["agent", "preempt", "partition", "freeze", "disk", "interrupt"])
    is_up = agent.status is None
    match kind:
        case "worker" if worker:
            hurt(worker, chance.choice(["kill", "raise", "stop", "hang" if cluster.uses_run else "kill"]))
            worker.is_unkillable = (
                chance.random() < 0.1 and worker.is_hung and worker.rank < cluster.ranks.world_size
            )
        case "agent":
            agent.exit()
            cluster.after(seconds, cluster.boot, index)
        case "preempt":
            agent.get_signal(signal.SIGTERM)
            cluster.after(seconds, cluster.boot, index)
        case "partition":
            cluster.partitioned.add(index)
            cluster.after(seconds, cluster.partitioned.discard, index)
        case "freeze" if not agent.is_frozen:
            agent.freeze(seconds)
        case "disk":
            cluster.full_disks.add(index)
            cluster.after(seconds, cluster.full_disks.discard, index)
        case "interrupt" if chance.random() < 0.3:
            agent.get_signal(signal.SIGINT)
        case _:
            return
    if is_up:
        faults.count(kind)


def hurt(worker, how):
    match how:
        case "kill":
            worker.exit(-signal.SIGKILL)
        case "raise":
            worker.fail()
        case "stop":
            worker.is_stopped = True
        case "hang":
            worker.is_hung = True


def play_many_faults(seed):
    cluster = make_cluster(seed, max_restarts=seed % 4)
    for _ in range(cluster.random.randint(1, 6)):
        cluster.after(cluster.random.uniform(0.6, 20), strike, cluster)
    cluster.finish()
    return cluster


def test_a_job_ends_and_keeps_the_invariants_under_any_faults():
    for_seeds(play_many_faults, 300)


def test_a_seed_gives_the_same_history():
    def trace(cluster):
        return cluster.now, [(agent.info.agent, type(report)) for agent, report in cluster.reports]

    assert trace(play_many_faults(7)) == trace(play_many_faults(7)) != trace(play_many_faults(8))


def test_one_fault_costs_one_restart_and_is_named():
    def play(seed):
        cluster = make_cluster(seed, uses_run=True)
        cluster.run_to_step(cluster.random.randint(1, 15))
        how = cluster.random.choice(["kill", "raise", "stop", "hang", "host"])
        worker = cluster.generation.workers[cluster.random.randrange(cluster.ranks.world_size)]
        faults.count("agent" if how == "host" else "worker")
        if how == "host":
            worker.agent.exit()
            cluster.after(cluster.random.uniform(0, 20), cluster.boot, worker.agent.index)
        else:
            hurt(worker, how)
        assert set(cluster.finish()) == {0}
        [named] = cluster.reported(reports.FailureSeen | reports.FailureInherited)
        kind = {
            "kill": protocol.Exited,
            "raise": Raised,
            "stop": failures.Suspended,
            "hang": failures.Stalled,
        }
        assert isinstance(named.failure.reason, kind.get(how, failures.NodeLost))
        assert named.failure.node == worker.agent.node
        assert named.failure.rank == (None if how == "host" else worker.rank)
        assert not named.failure.is_follow_on
        [over] = cluster.reported(reports.JobOver)
        assert (over.restarts, over.lost_steps) == (1, 0)

    for_seeds(play, 150)


def test_a_preemption_repeats_no_step_and_costs_no_restart():
    def play(seed):
        cluster = make_cluster(seed, uses_run=True, max_restarts=0, steps=30)
        cluster.run_to_step(cluster.random.randint(1, 15))
        agent = cluster.random.choice(cluster.history)
        agent.get_signal(signal.SIGTERM)
        faults.count("preempt")
        cluster.run_until(lambda: agent.status is not None)
        cluster.boot(agent.index)
        assert agent.status == 75
        assert all(status == 0 for status in cluster.finish())
        assert sum(each.steps_taken for each in cluster.generations.values()) == cluster.steps

    for_seeds(play, 100)
