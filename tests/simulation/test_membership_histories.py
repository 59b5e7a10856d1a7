"""Hosts come and go at random in jobs that may go on without them. `Storage` checks every commit."""

import random
import signal

from reknit.agent.controller import reports

from simulation import faults
from simulation.cluster import Cluster
from simulation.seeds import for_seeds
from simulation.test_controller_histories import (
    a_start_has_every_rank,
    every_wait_has_a_timer,
    hurt,
    success_means_the_last_step_is_committed,
)

FAULTS = ["kill", "kill", "power", "wipe", "preempt", "preempt", "split", "split", "freeze", "worker", "disk"]


def the_size_is_within_its_limits(agent, effects):
    job, hosts = agent.cluster.job, len(agent.cluster.nodes)
    for effect in effects:
        if isinstance(effect, reports.HostsChanged):
            assert (job.min_hosts or hosts - job.spares) <= len(effect.trainers) <= hosts - job.spares


def make_cluster(seed, **settings):
    chance = random.Random(seed)
    shares_disk = chance.random() < 0.4 or "local_dir" in settings
    fewest = 1 if shares_disk else 2
    hosts = chance.randint(fewest + 1, chance.choices([4, 8, 24, 64], [50, 42, 6, 2])[0])
    spares = chance.choice([0, chance.randint(0, hosts - fewest)])
    min_hosts = chance.randint(fewest, min(hosts - spares, hosts - 1))
    cluster = Cluster(
        seed,
        hosts=hosts,
        spares=spares,
        min_hosts=None if spares and chance.random() < 0.5 else min_hosts,
        shares_disk=shares_disk,
        steps=60,
        max_restarts=1000,
        join_timeout=300,
        **settings,
    )
    cluster.latency = chance.choice([0.001, 0.001, 0.1, 0.7])
    cluster.checks += [every_wait_has_a_timer, a_start_has_every_rank, the_size_is_within_its_limits]
    cluster.checks += [success_means_the_last_step_is_committed]
    return cluster


def strike(cluster):
    chance, hosts = cluster.random, range(len(cluster.nodes))
    leaders = [index for index, agent in cluster.agents.items() if agent.is_leading and agent.status is None]
    index = chance.choice(leaders if leaders and chance.random() < 0.4 else hosts)
    struck = {index, *chance.sample(hosts, chance.choice([0, 0, 1, len(hosts) // 2]))}
    seconds = chance.choice([0.5, 3, 9, 20, 40])
    if cluster.committed == cluster.steps:  # A host that came back now would start the job again.
        return
    kind, is_up = chance.choice(FAULTS), cluster.agents[index].status is None
    match kind:
        case "kill" | "power" | "preempt":
            for each in sorted(struck):
                if kind == "power":
                    cluster.partitioned.add(each)
                    cluster.after(seconds, cluster.partitioned.discard, each)
                agent = cluster.agents[each]
                agent.get_signal(signal.SIGTERM) if kind == "preempt" else agent.exit()
                cluster.after(seconds, revive, cluster, agent)
        case "wipe" if not cluster.wiped and cluster.storage.survives_without(index):
            cluster.wiped = True
            cluster.agents[index].exit()
            cluster.storage.wipe(index)
            cluster.after(seconds, revive, cluster, cluster.agents[index])
        case "split":
            cluster.sides.append(struck)
            cluster.after(seconds, cluster.sides.remove, struck)
        case "freeze" if not cluster.agents[index].is_frozen:
            cluster.has_frozen = True
            cluster.agents[index].freeze(seconds)
        case "worker" if workers := list(cluster.agents[index].workers.values()):
            hurt(workers[0], chance.choice(["kill", "stop", "hang"]))
        case "disk" if not cluster.shares_disk:
            cluster.full_disks.add(index)
            cluster.after(seconds, cluster.full_disks.discard, index)
        case _:
            return
    if is_up:
        faults.count(kind)


def revive(cluster, agent):
    if agent.status is None:
        cluster.after(1, revive, cluster, agent)
    elif cluster.committed != cluster.steps:
        cluster.boot(agent.index)


def play(seed, **settings):
    cluster = make_cluster(seed, **settings)
    cluster.wiped = cluster.has_frozen = False
    for _ in range(cluster.random.randint(1, 8)):
        cluster.after(cluster.random.uniform(0.6, 30), strike, cluster)
    cluster.run_until(lambda: cluster.committed == cluster.steps, limit=280)
    # Only workers whose agent stands still can outlive its lease.
    assert cluster.has_frozen or not cluster.storage.fenced, "Two generations ran at once."
    return cluster


def test_no_two_generations_commit_and_no_commit_is_lost():
    for_seeds(play, 50, scale=2)


def test_every_agent_ends_after_the_job_has():
    def play_to_the_end(seed):
        play(seed).finish(limit=1000)

    for_seeds(play_to_the_end, 20, scale=0.1)


def test_hosts_with_parameter_servers_come_and_go_too():
    for_seeds(lambda seed: play(seed, ps_per_host=1).finish(limit=1000), 8, scale=0.1)
