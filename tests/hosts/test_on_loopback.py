"""Several agents on loopback. Each has a directory of its own, which stands for a private disk."""

import json
import os
import re
import shutil
import signal

import numpy as np
import psutil
import pytest

import reknit

from support.checkpoints import files, flip_bit
from support.hosts import EVERY_SAVE, EVERY_SNAPSHOT, IN_STEP, SECRET, SLOW_AT_FIRST
from support.processes import SCRIPTS, is_gone, wait_until

FOR_EVER = ["--steps", 10**6]


def final_weight(rank, steps):
    return f"ended at {steps} with {np.random.RandomState(rank).random(steps).cumsum()[-1]}"


def test_private_disks_keep_two_copies_and_are_pruned_together(hosts, launch):
    late_first = [hosts.start(2, *EVERY_SAVE), hosts.start(1, *EVERY_SAVE)]
    late_first[0].expect(rf"Waiting up to .* for:\n.*{hosts.addresses[0]}.*nothing listens on its port")
    outputs = [agent.finish() for agent in reversed([*late_first, hosts.start(0, *EVERY_SAVE)])]
    for rank, output in enumerate(outputs):
        assert final_weight(rank, 30) in output
        assert "is not shared, so each pack is kept on 2 of their 3 disks" in output
    assert hosts.copies() == {2}
    [manifests] = {tuple(each.name for each in files(disk, "manifests")) for disk in hosts.disks[:3]}
    assert len(manifests) == 3

    newest = hosts.ask(1, "checkpoints", "list")[-1]
    assert (newest["step"], newest["damage"]) == (30, None)
    assert 0 < newest["share_here"] < 1
    assert newest["needs"] == f"the disk of {hosts.addresses[0]} or {hosts.addresses[2]}"
    status = hosts.ask(2, "status")
    assert (status["state"], status["hosts"], status["checkpoint_step"]) == ("done", 3, 30)
    assert "is not whole without the disk of" in launch.reknit(
        "checkpoints", "export", hosts.disks[0], "out.safetensors"
    ).finish(1)

    flip_bit(files(hosts.disks[1], "packs")[-1], 0)
    assert hosts.ask(1, "checkpoints", "verify", status=1)[-1]["damage"]
    assert not any(entry["damage"] for entry in hosts.ask(2, "checkpoints", "verify"))


def test_a_shared_directory_and_a_bucket_need_no_copies(hosts, bucket):
    for shared in hosts.disks[0], bucket:
        hosts.disks = [shared] * 3
        assert all("3 hosts are here, and share" in output for output in hosts.train())
        assert hosts.ask(0, "checkpoints", "list")[-1]["spread"] is None


def test_hosts_that_share_a_disk_count_as_one(hosts):
    hosts.disks[1] = hosts.disks[0]
    assert "kept on 2 of their 2 disks" in hosts.train()[0]
    assert hosts.copies(among=(0, 2)) == {2}


def test_every_host_shows_the_same_first_cause(hosts):
    outputs = hosts.train("--at", 12, "if rank == 2: raise ValueError('bad batch')", status=1)
    [last] = {output.splitlines()[-1] for output in outputs}
    assert re.fullmatch(
        r"reknit: First cause: rank 2 on 127.0.0.1.* step 12.*ValueError: bad batch \(.* lost\)", last
    )
    assert all("Restarting (1 of 3)" in output for output in outputs)


@pytest.mark.parametrize("index", [0, 2])
def test_a_preempted_host_is_waited_for_and_no_step_is_lost(hosts, index):
    arguments = ["--steps", 400, "--save-every", 1000, "--at", 20, "print('well under way')", *SLOW_AT_FIRST]
    agents = hosts.start_all(*arguments)
    agents[index].expect(r"\] well under way")
    agents[index].signal(signal.SIGTERM)
    step = re.search(r"last durable checkpoint is step (\d+)", agents[index].finish(75))[1]
    shutil.rmtree(hosts.disks[index])
    agents[index] = hosts.start(index, *arguments)
    for rank, agent in enumerate(agents):
        assert final_weight(rank, 400) in agent.finish()
        assert f"from {step}\n" in agent.output


def test_a_host_does_not_rejoin_a_preempted_leader_that_is_still_leaving(hosts):
    leader, slow, quick, absent = hosts.start_all(*FOR_EVER, among=(0, 1, 2, 3))
    leader.expect("reknit: Started")
    absent.signal(signal.SIGKILL)
    leader.expect(r"(?s)was lost.*Waiting up to")
    slow.signal(signal.SIGSTOP)  # The leader lingers for it to hang up.
    leader.signal(signal.SIGTERM)
    leader.finish(75)
    slow.signal(signal.SIGCONT)
    quick.expect(r"(?s)Preempted.*host 0 \S+ nothing listens")
    assert not re.search(r"host 0 \S+ was lost", quick.output)


def test_ctrl_c_on_one_host_stops_all(hosts):
    agents = hosts.start_all(*FOR_EVER)
    workers = [pid for agent in agents for pid in agent.workers()]
    agents[1].expect("from 0")
    agents[1].signal(signal.SIGINT)
    assert all("Interrupted" in agent.finish(130) for agent in agents)
    assert all(map(is_gone, workers))


@pytest.mark.parametrize("index", [0, 1])
def test_a_host_that_never_returns_ends_the_job_with_its_name(hosts, index):
    agents = hosts.start_all(*FOR_EVER, among=(0, 1), flags=["--join-timeout", 6])
    [worker] = agents[index].workers()
    wait_until(lambda: reknit.Checkpoints(hosts.disks[0]).committed())
    agents[index].signal(signal.SIGKILL)
    output = agents[1 - index].finish(1)
    assert "Gave up after 6 s (--join-timeout)" in output
    assert f"host {index} ({hosts.addresses[index]}) was lost" in output.splitlines()[-1]
    wait_until(lambda: is_gone(worker))


def test_different_settings_are_named(hosts):
    agents = [
        hosts.start(index, among=(0, 1), flags=["-n", index + 1, "--join-timeout", 5]) for index in (0, 1)
    ]
    assert "different settings: --workers-per-host is 2 there and 1 here" in agents[0].finish(1)
    assert "different settings: --workers-per-host is 1 there and 2 here" in agents[1].finish(1)


def test_too_few_disks_never_start_afresh(hosts):
    hosts.train(flags=["--replicas", 1])
    for output in hosts.train(among=(0, 1, 3), status=1):
        assert f"is not whole without the disk of {hosts.addresses[2]}" in output
        assert "from 0" not in output
    assert "from 30" in hosts.train(among=(2, 1, 0))[0]
    assert hosts.copies() == {2}


def test_a_disk_that_was_away_brings_no_pruned_step_back(hosts):
    hosts.train()
    hosts.train("--steps", 60, *EVERY_SAVE, among=(0, 1))
    assert "from 60" in hosts.train("--steps", 60)[2]
    [steps] = {tuple(each["step"] for each in hosts.ask(index, "checkpoints", "list")) for index in range(3)}
    assert len(set(steps)) == 3
    assert min(steps) > 30


def test_a_damaged_manifest_or_claim_never_spreads(hosts):
    hosts.train()
    with files(hosts.disks[1], "manifests")[-1].open("ab") as manifest:
        manifest.write(b"garbage")
    claim = hosts.disks[2] / "attempts/000001.json"
    nonce = json.loads(claim.read_text())["nonce"]
    claim.write_text(claim.read_text().replace(nonce, f"x{nonce[1:]}"))
    assert "from 30" in hosts.train()[0]
    assert not any(each["damage"] for index in range(3) for each in hosts.ask(index, "checkpoints", "verify"))


def test_a_run_that_grew_from_one_host_does_not_look_damaged(hosts, launch):
    launch.run("--dir", hosts.disks[0], SCRIPTS / "counter.py").finish()
    hosts.train()
    listed = [each for index in range(3) for each in hosts.ask(index, "checkpoints", "list")]
    assert not any(each["damage"] for each in listed)
    assert any(each["needs"] for each in listed)


def test_a_disk_emptied_under_its_agent_is_filled_at_the_next_restart(hosts):
    pause = "restarts or (print('pausing'), time.sleep(600))"
    agents = hosts.start_all(*EVERY_SAVE, "--at", 25, pause)
    [worker] = agents[1].workers()
    agents[1].expect(r"\] pausing")
    agents[0].expect(r"\] pausing")
    wait_until(lambda: all(files(disk, "manifests") for disk in hosts.disks[:3]))
    shutil.move(hosts.disks[1], hosts.disks[3])
    os.kill(worker, signal.SIGKILL)
    assert all("restores from its peers" in agent.finish() for agent in agents)
    assert hosts.copies() == {2}


def test_a_disk_that_fails_at_a_restart_is_waited_for(hosts):
    agents = hosts.start_all("--at", 12, "restarts or time.sleep(600)", among=(0, 1))
    [worker] = agents[1].workers()
    agents[1].expect("from 0")
    claims = hosts.disks[1] / "attempts"
    claims.rename(hosts.disks[2])
    claims.touch()
    os.kill(worker, signal.SIGKILL)
    agents[0].expect(r"Waiting up to .* for:\n.*a disk: On host 1 ")
    claims.unlink()
    assert all(final_weight(rank, 30) in agent.finish() for rank, agent in enumerate(agents))


def test_a_leader_that_was_frozen_takes_the_blame(hosts):
    agents = hosts.start_all(*FOR_EVER, among=(0, 1))
    agents[1].expect("from 0")
    agents[0].signal(signal.SIGSTOP)
    agents[1].expect("was lost")
    agents[0].signal(signal.SIGCONT)
    agents[0].expect(r"host 0 \S+ was lost: it stood still")
    agents[0].expect("Recovered")
    agents[0].signal(signal.SIGINT)
    assert not re.search(r"host 1 \S+ was lost", agents[0].finish(130))
    agents[1].finish(130)


def test_disks_that_trained_apart_are_not_mixed(hosts):
    hosts.train(among=(0, 1))
    hosts.train(among=(2, 3))
    for output in hosts.train(among=(0, 2), status=2):
        assert "hold checkpoints of runs that went on apart" in output


def test_gather_collects_over_the_network_or_disk_by_disk(hosts, launch, bucket, directory):
    hosts.train(*EVERY_SAVE)
    flip_bit(files(hosts.disks[1], "packs")[-1], 0)
    gather = ["checkpoints", "gather"]
    agents = [
        hosts.reknit(index, gather, [hosts.disks[index], *[bucket] * (index == 1)]) for index in range(3)
    ]
    assert "has 3 of 3 checkpoints" in [agent.finish() for agent in agents][1]
    assert "It needs the disk of" in launch.reknit(*gather, hosts.disks[0], directory).finish(1)
    assert reknit.Checkpoints(directory).committed() == []
    assert "only partly gathered" in launch.run("--dir", directory, SCRIPTS / "counter.py").finish(1)
    launch.reknit(*gather, hosts.disks[2], directory).finish()
    for whole in bucket, directory:
        output = launch.run("--dir", whole, "-n", 3, SCRIPTS / "counter.py", "--steps", 40).finish()
        assert all(final_weight(rank, 40) in output for rank in range(3))


STARTS_FROM_ANOTHER_RUN = """
    import os
    import numpy as np
    import reknit

    base, state = f"disk{os.environ['GROUP_RANK']}", {"weights": np.zeros(100)}
    options = {"only": "weights", "broadcast": "weights"}
    reknit.Checkpoints(base).restore(state, step=25, **options)
    print("by hand", state["weights"][0])
    with reknit.Run(state, init_from=base, **options) as run:
        print("ended at 30 with", state["weights"][0])
"""


@pytest.mark.parametrize("trained_on", [(0, 1, 2), pytest.param((1,), marks=pytest.mark.slow)])
def test_another_runs_disks_are_read_without_gathering(hosts, launch, tmp_path, trained_on):
    hosts.train(*EVERY_SAVE, among=trained_on, flags=["--replicas", 1])
    before = {file: file.read_bytes() for file in tmp_path.glob("disk*/**/*") if file.is_file()}
    script, ranks = launch.script(STARTS_FROM_ANOTHER_RUN), 3 if len(trained_on) == 3 else 1
    agents = [hosts.reknit(index, ["run"], ["--dir", f"new{index}", script]) for index in range(3)]
    for rank, output in enumerate(agent.finish() for agent in agents):
        assert final_weight(rank % ranks, 30) in output
        assert final_weight(rank % ranks, 25).replace("ended at 25 with", "by hand") in output
    assert {file: file.read_bytes() for file in tmp_path.glob("disk*/**/*") if file.is_file()} == before


@pytest.mark.slow
def test_damage_in_another_run_is_read_from_the_other_disk(hosts, launch, tmp_path):
    hosts.train(*EVERY_SAVE, flags=["--replicas", 3])
    packs = [file for file in tmp_path.glob("disk1/packs/**/*") if file.is_file()]
    assert packs
    for pack in packs:
        pack.write_bytes(bytes(byte ^ 1 for byte in pack.read_bytes()))
    script = launch.script(STARTS_FROM_ANOTHER_RUN)
    agents = [hosts.reknit(index, ["run"], ["--dir", f"new{index}", script]) for index in range(3)]
    for rank, agent in enumerate(agents):
        assert final_weight(rank, 30) in agent.finish()


def test_hosts_come_from_tf_config(hosts):
    cluster = {"chief": [0], "worker": [1]}
    agents = [hosts.task(cluster, role, 0, SCRIPTS / "counter.py") for role in cluster]
    assert all(final_weight(rank, 30) in agent.finish() for rank, agent in enumerate(agents))


def test_several_hosts_need_a_secret(hosts, launch):
    flags = ["--hosts", ",".join(hosts.addresses), "--host-index", 0]
    assert "Set REKNIT_TOKEN" in launch.run(*flags, SCRIPTS / "counter.py").finish(2)


def test_the_secret_shows_nowhere(hosts, tmp_path):
    agents = hosts.start_all(*FOR_EVER, "--at", 0, "print(dict(os.environ))", among=(0, 1))
    agents[1].expect("WORLD_SIZE")
    for agent in map(psutil.Process, (each.pid for each in agents)):
        assert SECRET not in str([each.cmdline() for each in (agent, *agent.children(recursive=True))])
    agents[0].signal(signal.SIGINT)
    assert not any(SECRET in agent.finish(130) for agent in agents)
    written = [os.path.join(folder, name) for folder, _, names in os.walk(tmp_path) for name in names]
    assert written
    assert not any(SECRET.encode() in (tmp_path / path).read_bytes() for path in written)


def test_a_host_that_is_replaced_gets_its_snapshot_from_the_next(hosts):
    script = ["--save-every", 1000, *IN_STEP, *EVERY_SNAPSHOT]
    stuck = ["--at", 9, "restarts or (print('stuck'), time.sleep(600))"]
    options = {"among": (0, 1), "flags": ["--snapshots", "every-step"]}
    for lost in 1, 0:
        for disk in hosts.disks:
            shutil.rmtree(disk, ignore_errors=True)
        agents = hosts.start_all(*script, *stuck, **options)
        for agent in agents:
            agent.expect(r"\] stuck")
        agents[lost].close()
        agents[lost] = hosts.start(lost, *script, *stuck, **options)
        outputs = [agent.finish() for agent in agents]
        assert "Resumed from step 9. It is a snapshot in memory." in outputs[0]
        for rank, output in enumerate(outputs):
            assert f"ended at 30 with {sum(np.random.RandomState(rank).random(30).tolist())}" in output


def test_a_host_that_is_replaced_is_rescued_by_the_next_from_its_step_record(hosts):
    records = "from step_records import use_records; use_records(); globals().update(rank=0)"
    has_arrived = (
        "sum(each.label.step == 9 for each in run._session._parts.memory.store.buffers.offers()) == 2"
    )
    stuck = f"while not ({has_arrived}): time.sleep(0.01)\nprint('stuck'), time.sleep(600)"
    script = ["--save-every", 1000, "--size", 20_000, "--at", -1, records, *IN_STEP]
    script += ["--at", 9, f"restarts or exec({stuck!r})"]
    agents = hosts.start_all(*script, among=(0, 1))
    for agent in agents:
        agent.expect(r"\] stuck")
    agents[1].close()
    agents[1] = hosts.start(1, *script, among=(0, 1))
    outputs = [agent.finish() for agent in agents]
    assert "Resumed from step 9. It was rescued from a survivor." in outputs[0]
    assert all(final_weight(0, 30) in output for output in outputs)


@pytest.mark.parametrize("is_interrupted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cold_host_starts_while_anothers_standby_is_still_importing(
    hosts, launch, tmp_path, is_interrupted
):
    launch.script(
        f"""
        import os, sys, time
        while "standby" in sys.orig_argv[2] and not os.path.exists("{tmp_path}/gate"):
            time.sleep(0.05)
        """,
        "tf_keras.py",
    )
    slow = ["--at", -1, "sys.path.append('.'); import tf_keras; del sys.modules['tf_keras']"]
    script = [*EVERY_SAVE, *slow, "--at", 7, "restarts or (print('held'), time.sleep(600))"]
    agents = hosts.start_all(*script, among=(0, 1))
    for agent in agents:
        agent.expect(r"\] held")
    agents[1].close()
    agents[1] = hosts.start(1, *script, among=(0, 1))
    agents[1].expect("Started: rank 1")
    if is_interrupted:
        agents[0].signal(signal.SIGINT)
        assert "Started warm" not in agents[0].finish(130)
    else:
        (tmp_path / "gate").touch()
        assert re.search("Started warm: rank 0(?s:.*)ended at 30", agents[0].finish())
