"""Roles, and what each gets of a host."""

from hypothesis import given
from hypothesis import strategies as st

from reknit.agent.process.environment import environment_of
from reknit.agent.protocol import Start
from reknit.agent.spec import WorkerSpec
from reknit.cluster.membership import Member, Membership
from reknit.cluster.nodes import NodeList
from reknit.cluster.ranks import RankAssignment, assign_roles
from reknit.cluster.tf_config import parse_tf_config
from reknit.config.job import Job
from reknit.net.tasks import Task


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_every_process_has_one_name_and_the_loop_comes_first(hosts, workers, servers, evaluator):
    nodes = NodeList(tuple(Task("host", index, "a", 1 + index) for index in range(hosts)))
    assigned = RankAssignment.of(assign_roles(nodes, workers, servers, evaluator=evaluator))
    ranks = range(len(assigned.instances))
    assert len(set(map(assigned.name, ranks))) == hosts * (workers + servers) + bool(servers) + evaluator
    assert sorted(rank for node in nodes.ids for rank in assigned.on_node(node)) == list(ranks)
    assert assigned.world_size == (1 if servers else hosts * workers)
    assert assigned.node_of(0) == nodes.ids[0]
    assert not any(map(assigned.is_auxiliary_node, nodes.ids))


def test_only_workers_and_the_evaluator_get_gpus(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    job = Job(str(launch.script("")), workers_per_host=2, ps_per_host=1, evaluator=True)
    spec, member = (
        WorkerSpec.of(job, NodeList()),
        Member(["worker", "worker", "ps", "chief", "evaluator"], "127.0.0.1", [1, 2, 3, 4, 5, 6]),
    )
    start = Start("job", 0, Membership("first", {spec.nodes.own_id: member}, spec.nodes.own_id), 7)
    environments = {spec.ranks.name(rank): environment_of(spec, rank, start) for rank in spec.own_ranks}
    visible = {name: each["CUDA_VISIBLE_DEVICES"] for name, each in environments.items()}
    assert visible == {"chief": "", "worker 0": "4", "worker 1": "5", "ps 0": "", "evaluator": "6"}
    assert str(parse_tf_config(environments["ps 0"]["TF_CONFIG"]).me) == "ps 0 (127.0.0.1:4)"
    assert parse_tf_config(environments["evaluator"]["TF_CONFIG"]).is_evaluator
