"""A torchrun command line means the same to `reknit run`, or is refused with the remedy."""

import os
import random
import re
import signal
import sys

import pytest

from reknit import Checkpoints
from reknit.cli.command_line import misplaced_flags, take_torchrun_flags
from reknit.cluster.nodes import MeetingPoint
from reknit.config.torchrun import SWITCHES, TORCHRUN_FLAGS, flags_from_variables, translate
from reknit.errors import ConfigError
from reknit.net.tasks import Task

from support.processes import ROOT, SCRIPTS, wait_until

OWN = {"--dir": True, "-n": True, "--cold": False, "-m": False}


def meaning(line, gpus=0):
    flags, rest = take_torchrun_flags([*line.split(), "train.py"], OWN)
    assert rest == ["train.py"]
    return translate(flags, lambda: gpus)


def first(host, port):
    return Task("host", 0, host, port)


def test_every_flag_of_the_installed_torchrun_is_known_in_each_spelling():
    parser = pytest.importorskip("torch.distributed.run").get_args_parser()
    actions = [each for each in parser._actions if each.option_strings and each.dest != "help"]
    assert {f"--{each.dest.replace('_', '-')}" for each in actions} == set(TORCHRUN_FLAGS)
    defaults = {}
    for action in actions:
        flag, value = f"--{action.dest.replace('_', '-')}", [] if action.nargs == 0 else ["1"]
        assert (flag in SWITCHES) == (not value)
        for spelling in set(action.option_strings) - OWN.keys():
            assert take_torchrun_flags([spelling, *value, "a.py"], OWN) == ({flag: "1"}, ["a.py"])
        if action.default not in (None, False, []):
            defaults[flag] = str(action.default)
    result = translate(defaults, lambda: 0)
    assert (result.problems, result.warnings, result.meeting) == ([], [], None)


def test_every_flag_is_on_the_page():
    page = (ROOT / "docs/torchrun.md").read_text()
    assert [flag for flag in TORCHRUN_FLAGS if f"`{flag}`" not in page] == []


def test_only_the_words_before_the_script_are_taken():
    words = ["--dir", "--nnodes", "--nproc=2", "--cold", "-t3", "--nnode", "1", "a.py", "--role", "x"]
    assert take_torchrun_flags(words, OWN) == (
        {"--nproc-per-node": "2", "--tee": "3", "--nnodes": "1"},
        ["--dir", "--nnodes", "--cold", "a.py", "--role", "x"],
    )
    assert take_torchrun_flags(["--", "--nnodes", "2"], OWN) == ({}, ["--", "--nnodes", "2"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--master a", "could be --master-addr or --master-port"),
        ("--node_rank --nnodes 2", "--node-rank needs a value"),
        ("--standalone=1", "takes no value"),
    ],
)
def test_a_malformed_flag_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        meaning(line)


def test_workers_are_counted_as_torchrun_does():
    cores = len(os.sched_getaffinity(0))
    cases = {("3", 8): 3, ("gpu", 8): 8, ("auto", 8): 8, ("cpu", 8): cores, ("auto", 0): cores}
    for (text, gpus), workers in cases.items():
        assert meaning(f"--nproc_per_node {text}", gpus).settings == {"workers_per_host": workers}


@pytest.mark.parametrize(
    ("line", "point"),
    [
        ("--standalone --rdzv-endpoint a:1", None),
        ("--nnodes 1:1 --rdzv-backend c10d --rdzv-endpoint localhost:0", None),
        ("--nnodes 2 --node_rank 1 --master_addr A", MeetingPoint(first("a", 29500), 2, 1)),
        ("--nnodes 2:2 --master-addr [::1] --master-port 7", MeetingPoint(first("::1", 7), 2)),
        ("--nnodes 2 --master-addr ::1", MeetingPoint(first("::1", 29500), 2)),
        ("--nnodes 2 --node-rank 0 --master-addr b --rdzv-endpoint a:7", MeetingPoint(first("a", 7), 2, 0)),
        (
            "--nnodes 3 --rdzv-backend c10d --rdzv-endpoint a --rdzv-id 9 --node-rank 0 --local-addr b",
            MeetingPoint(first("a", 29400), 3, None, "9", "b"),
        ),
        (
            "--nnodes 2 --rdzv-endpoint a:7 --rdzv-conf last_call_timeout=90",
            MeetingPoint(first("a", 7), 2, last_call=90),
        ),
        ("--nnodes 2 --rdzv-endpoint a:7 --rdzv-conf is_host=1", MeetingPoint(first("a", 7), 2, 0)),
        (
            "--nnodes 2 --rdzv-endpoint a:7 --rdzv-conf is_host=no",
            MeetingPoint(first("a", 7), 2, may_lead=False),
        ),
    ],
)
def test_where_the_hosts_meet(line, point):
    result = meaning(line)
    assert (result.meeting, result.problems, result.warnings) == (point, [], [])


def test_a_range_of_hosts_sets_the_least():
    result = meaning("--nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint a")
    assert (result.settings["min_hosts"], result.meeting.size, result.problems) == (2, 4, [])
    assert "min_hosts" not in meaning("--nnodes 4:4").settings


def test_flags_become_settings_or_remarks():
    result = meaning(
        "--max_restarts 0 --shutdown-timeout 9 --rdzv_conf join_timeout=60,other=1 --logs-specs a"
    )
    assert result.settings == {"max_restarts": 0, "grace": 9, "join_timeout": 60}
    assert [each.split(".")[0] for each in result.warnings] == ["--logs-specs has no effect"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nnodes 4:2", "as in 2:4"),
        ("--nnodes 0", "--nnodes must be a whole number"),
        ("--nnodes 2 --node-rank 2", "from 0 to 1, not '2'"),
        ("--nnodes 2 --standalone", "Remove one"),
        ("--nnodes 2 --rdzv-backend zeus", "Use c10d"),
        ("--nnodes 2 --rdzv-backend etcd --rdzv-conf protocol=ftp", "http or https"),
        ("--nnodes 2 --rdzv-endpoint a:0", "port outside"),
        ("--nproc-per-node gpu", "shows no GPU"),
        ("--nproc-per-node xpu", "a number, gpu, cpu or auto"),
        ("--max_restarts=-1", "--max-restarts must be a whole number"),
        ("--rdzv-conf timeout", "key=value"),
        ("--tee 4", "0, 1, 2 or 3"),
        ("-r 0:1,1", "as in 0:1,1:3"),
        ("--numa-binding near", "one of node, socket"),
        ("--signals-to-handle SIGTERM,SIGKILL", "has SIGKILL"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, message):
    [problem] = meaning(line).problems
    assert message in problem


def test_variables_stand_for_flags_that_no_setting_has_decided():
    variables = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "4", "PET_STANDALONE": "0"}
    assert flags_from_variables(variables, {}) == {"--nnodes": "2", "--nproc-per-node": "4"}
    assert flags_from_variables(variables, {"hosts": ()}) == {"--nproc-per-node": "4"}


def test_a_flag_after_the_script_gets_a_remark_unless_it_is_the_scripts(launch):
    script = launch.script("parser.add_argument('--log_dir')")
    args = ["--dir=a", "--log_dir", "b", "--grace", "1", "--nproc_per_node", "2", "--lr", "1"]
    remarks = misplaced_flags(args, str(script), ["grace"])
    assert [each.split()[0] for each in remarks] == ["--dir", "--nproc_per_node"]


def test_a_line_runs_as_it_is(launch):
    launch.script("import os, sys; print(os.environ['WORLD_SIZE'], sys.argv[1:])", "train.py")
    line = ["--standalone", "--nnodes=1", "--nproc_per_node", "gpu", "-m", "train", "--dir", "a"]
    output = launch.run(*line, CUDA_VISIBLE_DEVICES="0,1").finish()
    assert output.count("2 ['--dir', 'a']") == 2
    assert "warning: --dir comes after the script" in output


def test_all_mistakes_are_reported_at_once(launch):
    output = launch.run("--nnodes", 2, "--host-index", 0, "--no-python", launch.script("")).finish(2)
    for part in "needs a secret", "--host-index and --nnodes both say", "must be a program":
        assert part in output


def test_a_filter_keeps_other_ranks_output_in_their_logs_and_shows_their_failure(launch, directory):
    script = launch.script("""
        import os, time
        print("from", os.environ["RANK"], flush=True)
        if os.environ["RANK"] == "0":
            open("printed", "w").close()
            time.sleep(600)
        while not os.path.exists("printed"):
            time.sleep(0.01)
        raise ValueError("no labels")
    """)
    output = launch.run("--dir", directory, "--nproc=2", "--local-ranks-filter", 0, script).finish(1)
    assert ("from 0" in output, "from 1" in output, "ValueError: no labels" in output) == (True, False, True)
    assert "from 1" in (directory / "logs/rank-1.log").read_text()


@pytest.fixture(params=["reknit", pytest.param("torchrun", marks=pytest.mark.slow)])
def either(request, launch, monkeypatch):
    """Starts a line with each launcher, so that torchrun itself confirms what the tests expect."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    launcher = ["reknit", "run"] if request.param == "reknit" else ["torch.distributed.run"]
    return lambda *line, **variables: launch.python(
        "-m", *launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", *line, **variables
    )


def test_output_goes_where_torchrun_sends_it(either, launch, tmp_path):
    script = launch.script("""
        import os, sys
        for word in "loss,1", "other":
            print(f"out{os.environ['RANK']} {word}")
            print(f"err{os.environ['RANK']} {word}", file=sys.stderr)
    """)
    line = ["--nproc-per-node", 4, "--log-dir", "logs", "--role", "net", "--local-ranks-filter", "0,1,2"]
    line += ["-r", "0:1,1:3", "-t", "1:2,2:1,3:1", "--duplicate-stdout-filters", "s,,1,absent"]
    output = either(*line, "--duplicate-stderr-filters", "other", script).finish()
    assert set(re.findall(r"(\[net\d\]:)?(\w+) other", output)) == {
        *(("", "err0"), ("[net1]:", "err1"), ("[net2]:", "out2"), ("", "err2"))
    }
    [folder] = tmp_path.glob("logs/*/attempt_0")
    assert {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.log")} == {
        **{f"{rank}/stdout.log": f"out{rank} loss,1\nout{rank} other\n" for rank in range(4)},
        "1/stderr.log": "err1 loss,1\nerr1 other\n",
        "filtered_stdout.log": "[net2]:out2 loss,1\n",
        "filtered_stderr.log": "[net1]:err1 other\n",
    }


def test_a_program_gets_torchruns_variables(either):
    show = "echo has $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES $ROLE_NAME $OMP_NUM_THREADS"
    show += " $TORCHELASTIC_RUN_ID ${local_rank}; yes | head -n 1"
    line = ["--nproc-per-node", 2, "--role", "net", "--virtual-local-rank", "--no-python", "sh", "-c", show]
    output = either("--rdzv-id", "a7", *line, CUDA_VISIBLE_DEVICES="5,7,2,3").finish()
    assert sorted(re.findall(r"has (\d.*)", output)) == ["0 0 5 net 1 a7 0", "1 0 7 net 1 a7 1"]
    assert "Broken pipe" not in output


def test_a_run_in_a_program_saves_at_a_signal_that_is_named(launch, directory):
    line = ["--dir", directory, "--signals-to-handle", "SIGUSR2", "--no-python", "sh", "-c", '"$0" "$@"; :']
    line += [sys.executable, SCRIPTS / "counter.py", "--steps", 10**6, "--save-every", 10**6]
    job = launch.run(*line, "--at", 3, "print('training')")
    job.expect(r"\] training")
    job.signal(signal.SIGUSR2)
    assert "Got SIGUSR2" in job.finish(75)
    assert Checkpoints(directory).committed()[-1] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "timeout 600"])
def test_a_run_in_a_shell_script_is_restarted_and_saves_at_a_signal(launch, directory, tmp_path, prefix):
    wrapper = launch.script(
        f'#!/bin/sh\nset -e\n{prefix} {sys.executable} "$@" | tee log\ntouch after', "train.sh"
    )
    wrapper.chmod(0o755)
    line = ["--dir", directory, "--signals-to-handle", "SIGUSR2", "--no-python", wrapper]
    line += [SCRIPTS / "counter.py", "--save-every", 1000]
    wait = "print('waiting'); [time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]"
    job = launch.run(
        *line, "--steps", 10**6, "--at", 3, "restarts or 1 / 0", "--at", 7, f"{wait}; print('saving')"
    )
    job.expect("ZeroDivisionError")
    shell = job.workers()[0]
    job.expect(r"\] waiting")
    (tmp_path / "after").unlink(missing_ok=True)  # The pipeline has hidden the error from the shell.
    job.signal(signal.SIGUSR2)
    wait_until(lambda: not os.path.exists(f"/proc/{shell}"))
    (tmp_path / "go").touch()
    assert "Got SIGUSR2" in job.finish(75)
    assert "saving" in (tmp_path / "log").read_text()
    assert not (tmp_path / "after").exists()
    output = launch.run(*line, "--steps", 60).finish()
    assert int(re.search(r"\] from (\d+)", output)[1]) >= 8
    assert (tmp_path / "after").exists()


@pytest.mark.parametrize("first_line", ["", pytest.param("random.seed(1)", marks=pytest.mark.slow)])
def test_a_programs_script_splits_its_data_alike_at_a_restart(launch, directory, first_line):
    script = launch.script(f"""
        import os, random
        import numpy as np
        {first_line}
        import reknit

        print("split", random.random(), 0 if {bool(first_line)} else np.random.permutation(9))
        with reknit.Run({{}}) as run:
            for step in run.steps(3):
                if step == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    os.kill(os.getpid(), 9)
    """)
    output = launch.run(
        "--dir", directory, "--max-restarts=1", "--no-python", sys.executable, script
    ).finish()
    before, after = re.findall(r"\] split (.*)", output)
    assert before == after
    assert (before == f"{random.Random(1).random()} 0") == bool(first_line)


@pytest.mark.slow
def test_a_kill_and_a_hang_count_although_a_pipeline_hides_them(launch, directory):
    faults = ["--at", 7, "restarts or die()", "--at", 12, "restarts != 1 or time.sleep(600)"]
    line = ["--dir", directory, "--stall-timeout", 10, "--no-python", "sh", "-c", '"$0" "$@" 2>&1 | cat']
    output = launch.run(*line, sys.executable, SCRIPTS / "counter.py", *faults).finish()
    assert (output.count("Restarting"), "ended at 30" in output) == (2, True)
    assert "in act" in (directory / "logs/rank-0.log").read_text()


@pytest.mark.slow
def test_a_kill_counts_although_the_program_goes_on_to_its_next_stage(launch, directory):
    stages = '"$0" "$1" --at 7 "restarts or die()"; "$0" "$2"'
    second = launch.script("""
        import reknit
        with reknit.Run({}, directory="second") as run:
            pass
    """)
    line = ["--dir", directory, "--no-python", "sh", "-c", stages, sys.executable]
    output = launch.run(*line, SCRIPTS / "counter.py", second).finish()
    assert (output.count("Restarting"), "ended at 30" in output) == (1, True)


@pytest.mark.slow
def test_workers_are_bound_to_the_cores_that_pytorch_picks(launch, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    launch.script(
        f"""
        import sys
        if "numa" in " ".join(sys.orig_argv[:4]) and "-c" in sys.orig_argv:  # Each GPU has its own node.
            from torch.numa import binding
            binding._get_numa_node_index_for_gpu_index = lambda gpu_index: gpu_index
            binding._get_cpu_indices_for_numa_node_MAYBE_NOT_ALLOWED = (
                lambda numa_node_index: {{{cores}[numa_node_index - 1]}}
            )
        """,
        "sitecustomize.py",
    )
    script = launch.script("import os; print('on', os.environ['RANK'], os.sched_getaffinity(0))")
    line = ["--nproc-per-node", 2, "--numa-binding", "node", script]
    output = launch.run(*line, PYTHONPATH=str(tmp_path)).finish()
    assert (f"on 0 {{{cores[-1]}}}" in output, f"on 1 {{{cores[0]}}}" in output) == (True, True)
    assert "cannot find the cores near each worker's GPU" in launch.run(*line).finish(2)
