"""What reaches the hosts: names, paths, variables and requirements."""

import base64
import io
import json
import os
import random
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from reknit.cli import run as run_command
from reknit.config.job_file import read_job_file
from reknit.platforms.base import Submission
from reknit.platforms.kubernetes import jobset
from reknit.platforms.packaging import bootstrap
from reknit.platforms.packaging.package import Package
from reknit.platforms.registry import PLATFORMS
from reknit.platforms.ssh.client import SshClient
from reknit.platforms.ssh.remote import HostStatus
from reknit.storage import open_store

from support.clouds import Image, add_requirement

SECTIONS = {
    "ssh": {"hosts": "a:1 b:1"},
    "slurm": {"host_count": 2},
    "kubernetes": {"image": "a"},
    "sagemaker": {
        "role": "arn:aws:iam::123456789012:role/a",
        "image": "a",
        "instance_type": "ml.m5.large",
        "staging": "s3://b",
    },
    "vertex": {"project": "a", "region": "a-b1", "image": "a", "machine_type": "a", "staging": "gs://b"},
}


def submission(file, on):
    settings, problems = read_job_file(file)
    assert not problems
    return Submission.of(file, settings, on)


@pytest.fixture
def dry_run(command, project):
    def run(on, section=None, status=0, **settings):
        file = project.write(**settings, **{on: SECTIONS[on] | (section or {})})
        return command("submit", file, "--on", on, "--dry-run", status=status)

    return run


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(name, text):
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o700)
        return folder / name

    return write


def test_a_host_keeps_its_folder_whatever_its_place_in_the_list(dry_run):
    def folders(hosts):
        return re.findall(r"/demo/(.*)/code", dry_run("ssh", {"hosts": hosts}))

    assert folders("a:1 b:1 c:1") == ["a", "b", "c"]
    assert folders("c:2 b:1") == ["c", "b"]
    assert folders("a:1 a:2") == ["a-1", "a-2"]


def test_a_host_that_is_renamed_keeps_its_run(project, tool, tmp_path, monkeypatch):
    tool("ssh", 'for last; do :; done; exec sh -c "$last"')
    request = SshClient.request
    monkeypatch.setattr(  # No agent is started, and no port is opened.
        SshClient,
        "request",
        lambda self, verb, **details: (
            request(self, "install", **details)
            if verb == "install"
            else HostStatus("idle", versions={"reknit": version("reknit")})
        ),
    )
    folder = tmp_path / "hosts/demo"
    for hosts in "a:1 b:1", "c:1 a:1":
        section = {"hosts": hosts, "python": sys.executable, "folder": str(folder.parent)}
        PLATFORMS["ssh"](submission(project.write(ssh=section), "ssh")).start()
        for each in folder.iterdir():
            with (each / "code/written").open("a") as file:
                file.write(each.name)
    assert {each.name: (each / "code/written").read_text() for each in folder.iterdir()} == {
        "a": "aa",
        "c": "bc",
    }


def test_different_files_get_different_names():
    def name(code, file):
        return Submission.of(Path(code, file), {"module": "a", "code": code}, "ssh").name

    assert name("/x/resnet", "configs/job.yaml") == "resnet-configs-job"
    files = "job", "configs/job", "a-b", "a_b", "A-b", "日", "本", f"{'a' * 50}1", f"{'a' * 50}2"
    names = [name(code, f"{file}.yaml") for code in ("/x/resnet", "/x/bert") for file in files]
    assert len(set(names)) == len(names)
    assert name("/x/bert", "a_b.yaml") == name("/y/bert", "a_b.yaml")


@pytest.mark.parametrize(
    ("given", "shipped"),
    [
        ("a/run", "gs://b/demo/a/run"),
        ("~/a/run", "gs://b/demo/_home/a/run"),
        ("/a/run", "gs://b/demo/_root/a/run"),
        ("/gcs/other/run", "gs://other/run"),
    ],
)
def test_a_local_dir_keeps_its_whole_path_in_the_bucket(dry_run, given, shipped):
    assert f"dir: {shipped}\n" in dry_run("vertex", dir=given)


def test_a_container_has_no_home_and_paths_on_its_volumes_stay(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = {"dir": "~/run", "inputs": {"a": "~/data"}}
    on_volume = dry_run("kubernetes", {"volumes": {"home": str(tmp_path)}}, **paths)
    off_volume = dry_run("kubernetes", **paths)
    for output in on_volume, off_volume:
        assert f"dir: {tmp_path}/run\n" in output
        assert f"a: {tmp_path}/data\n" in output
        assert "script: train it.py\n" in output
    assert "warning" not in on_volume
    assert "checkpoints vanish with the pods" in off_volume
    in_code = dry_run("kubernetes", {"volumes": {"home": str(tmp_path)}}, dir="run")
    assert f"dir: {tmp_path}/" in in_code


@pytest.mark.parametrize("on", ["kubernetes", "sagemaker", "vertex"])
def test_an_input_that_a_container_would_lack_is_refused(dry_run, on):
    assert "matches no file that is copied" in dry_run(on, exclude="*.txt", status=2)
    assert "a: '*.txt'" in dry_run(on, inputs={"a": "*.txt"})


@pytest.mark.parametrize("on", SECTIONS)
def test_a_job_keeps_its_roles_and_a_dry_run_hides_its_secrets(dry_run, on):
    env = {"HF_TOKEN": "hunter2", "DATABASE": "postgres://me:hunter2@db.invalid"}
    output = dry_run(on, env=env, ps_per_host=2, evaluator=True)
    assert "hunter2" not in output
    for line in "HF_TOKEN: <hidden>", "ps_per_host: 2", "evaluator: true":
        assert line in output


def test_the_package_has_the_jobs_roles_its_secrets_and_all_of_reknit(project, tmp_path):
    file = project.write(env={"HF_TOKEN": "hunter2"}, ps_per_host=2, evaluator=True)
    bootstrap.unpack(io.BytesIO(Package(submission(file, "ssh")).runnable()), tmp_path / "host")
    job = read_job_file(tmp_path / "host/code" / bootstrap.JOB)[0]
    assert (job["ps_per_host"], job["evaluator"], job["env"]) == (2, True, {"HF_TOKEN": "hunter2"})
    assert (tmp_path / "host/lib/reknit/cli/report.html").exists()


def test_reknit_is_dropped_from_requirements_and_its_extras_are_kept(project):
    kept = "reknit-tools\nmy-reknit==1\nnumpy  # for reknit\n-f ./reknit\n-r more.txt\n"
    dropped = (
        "reknit\nReknit[torch]>=0.1  # ours\nreknit==0.1 \\\n  --hash=sha256:0\nreknit @ file:///a\n"
        "-e ../reknit\n-e git+https://a.invalid/b.git@c#egg=reknit\ngit+https://a.invalid/reknit.git@c\n"
    )
    (project.folder / "needs.txt").write_text(dropped + kept)
    (project.folder / "more.txt").write_text("reknit\neinops\n-r needs.txt\n")
    packed = Package(submission(project.write(requirements="needs.txt"), "ssh"))
    archive = zipfile.ZipFile(io.BytesIO(packed.runnable()))
    assert archive.read("code/needs.txt").decode() == kept
    assert archive.read("code/more.txt") == b"einops\n-r needs.txt\n"
    assert b"\0torch" in archive.read(bootstrap.NEEDS)
    assert re.search(rb"backports.zstd[^\0]*python_version", archive.read(bootstrap.NEEDS))


def test_a_pod_whose_pip_fails_counts_against_the_backoff_limit(project, tool, tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap.sys, "executable", str(tool("python", "exit 1")))
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "1")
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))
    with pytest.raises(SystemExit) as ending:
        bootstrap._install([])
    found = jobset.objects(submission(project.write(**SECTIONS), "kubernetes"), b"", "")[-1]
    rules = found["spec"]["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"]["rules"]
    special = [code for rule in rules for code in rule.get("onExitCodes", {}).get("values", ())]
    assert ending.value.code not in (0, *special)


def test_a_strict_setup_does_not_turn_off_the_requeue(project, tool, tmp_path):
    tool("srun", "exit 75")
    tool("scontrol", f'echo "$@ $FROM_SETUP" > {tmp_path}/called')
    file = project.write(slurm={"setup": ["set -euo pipefail", "export FROM_SETUP='a b'"]})
    (project.folder / ".reknit/demo").mkdir(parents=True)
    script = 'sbatch() { bash -c "$(cat)"; }\n' + PLATFORMS["slurm"](submission(file, "slurm")).describe()
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    assert subprocess.run(["bash", "-c", script], env=os.environ | slurm).returncode == 75
    assert (tmp_path / "called").read_text() == "requeue 7 a b\n"


def test_a_colleague_follows_a_slurm_job_but_cannot_stop_or_double_it(command, project, tool):
    (folder := project.folder / ".reknit/demo").mkdir(parents=True)
    (folder / "latest").write_text("7")
    submit = "submit", project.write(), "--on", "slurm"
    running = 'case "$*" in *--jobs=7*) echo 7 RUNNING None;; esac'
    squeue = tool("squeue", running)
    assert "another user's" in command(*submit, "--stop", status=2)
    assert "already running" in command(*submit, status=2)
    forgotten = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
    tool("squeue", f"if [ -e {squeue}.asked ]; then {forgotten}; fi; touch {squeue}.asked; {running}")
    (folder / "7.status").write_text("0")
    assert "Slurm job 7 is running" in command(*submit, "--follow")


@pytest.mark.parametrize("verb", [["check"], ["run", "--job"]])
def test_the_agent_opens_storage_with_the_jobs_variables(command, project, monkeypatch, verb):
    env = dict.fromkeys(("AWS_PROFILE", "AZURE_STORAGE_ACCOUNT", "GOOGLE_BUCKET", "OTHER"), "job")
    for name in env:
        monkeypatch.setenv(name, "shell")

    def check_storage(job, timeout):
        yield run_command.Finding("error", " ".join(os.environ[name] for name in env))

    monkeypatch.setattr(run_command.preflight, "check_storage", check_storage)
    monkeypatch.setattr(run_command, "PREEMPTION", ())  # This process keeps its own signal handlers.
    assert "job job job shell" in command(*verb, project.write(env=env), status=2)


def test_variables_are_expanded_once_in_paths_and_env(project, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("MINE", "a${SCRATCH}")
    env = {"A": "${MINE}", "B": "pa$SCRATCH $${SCRATCH}"}
    file = project.write(dir="$SCRATCH/run", inputs={"a": "${SCRATCH}/$$b"}, env=env, args=["${SCRATCH}"])
    (tmp_path / "sent.yaml").write_bytes(submission(file, "slurm").job_file(is_moved=False))
    job = read_job_file(tmp_path / "sent.yaml")[0]
    assert (job["dir"], job["inputs"], job["args"]) == ("/scratch/run", {"a": "/scratch/$b"}, ["${SCRATCH}"])
    assert job["env"] == {"A": "a${SCRATCH}", "B": "pa$SCRATCH ${SCRATCH}"}


def test_only_a_variable_that_is_used_must_be_set(command, project, dry_run):
    assert "dir has $ABSENT, which is not set" in dry_run("slurm", {"dir": "$ABSENT/run"}, status=2)
    assert not read_job_file(project.file)[1]
    assert "dir: s3://b/run" in dry_run("slurm", {"dir": "s3://b/run"}, dir="s3://$ABSENT/run")
    assert "is not set" in command("check", "--offline", project.file, status=2)
    assert not read_job_file(project.file, unused=["dir"])[1]


def test_variables_are_expanded_in_a_platforms_own_keys(command, project, dry_run, monkeypatch):
    monkeypatch.setenv("TEAM", "vision")
    section = {"image": "a:$TEAM", "secrets": ["${TEAM}-keys"], "volumes": {"${TEAM}-data": "/$TEAM"}}
    shown = dry_run("kubernetes", section)
    for part in "image: a:vision", "name: vision-keys", "claimName: vision-data", "mountPath: /vision":
        assert part in shown
    shown = dry_run("slurm", {"options": ["--account=$TEAM"], "setup": "echo $TEAM $SLURM_JOB_ID"})
    assert ("--account=vision" in shown, "echo $TEAM $SLURM_JOB_ID" in shown) == (True, True)
    [line] = dry_run("vertex", {"region": "$ABSENT"}, status=2).splitlines()
    assert "region has $ABSENT, which is not set" in line
    assert not read_job_file(project.file)[1]
    assert "region has $ABSENT" in command("check", "--offline", project.file)


@pytest.mark.slow
def test_code_that_secrets_cannot_carry_comes_through_the_bucket(
    command, project, tool, bucket, launch, tmp_path
):
    tool("kubectl", f'[ "$1" != create ] || cat >> {tmp_path}/created; echo >> {tmp_path}/created')
    noise = random.Random(0).randbytes(9_000_000)
    (project.folder / "noise").write_bytes(noise)
    (project.folder / "train it.py").write_text("import os, tiny; print('has', os.path.getsize('noise'))")
    (store := open_store(bucket)).put("package/demo.7", b"of an earlier submission")
    file = project.write(dir=bucket, kubernetes=SECTIONS["kubernetes"], **add_requirement(project))
    assert f"uploaded to {bucket}/package" in command("submit", file, "--on", "kubernetes", "--dry-run")
    command("submit", file, "--on", "kubernetes", "--detach")
    assert set(store.list("package")) == {"package/demo.0", "package/demo.1"}
    uploaded = b"".join(store.read(f"package/demo.{n}", 0, 9_000_000) for n in range(2))
    names = zipfile.ZipFile(io.BytesIO(uploaded)).namelist()
    assert ("code/noise" in names, [name for name in names if name.endswith(".yaml")]) == (True, [])
    secrets = json.loads((tmp_path / "created").read_text().strip().splitlines()[0])["items"]
    parts = [base64.b64decode(data) for each in secrets for data in each.get("data", {}).values()]
    (tmp_path / "job.zip").write_bytes(b"".join(parts))
    image = Image(tmp_path / "image")
    assert "has 9000000" in launch.command(image.python, "job.zip", **image.environment).finish()
    store.put("package/demo.1", b"other code")
    assert "is not what was submitted" in launch.command(image.python, "job.zip", **image.environment).finish(
        1
    )


def test_only_the_submitter_can_read_env_under_slurm(command, project, tool, tmp_path):
    tool("squeue", "")
    tool("sbatch", f"cat > {tmp_path}/script; echo 7")
    command("submit", project.write(env={"A": "hunter2"}), "--on", "slurm", "--detach")
    assert "hunter2" not in (tmp_path / "script").read_text()
    [file] = [each for each in project.folder.glob(".reknit/demo/*") if "hunter2" in each.read_text()]
    assert not file.stat().st_mode & 0o077


def test_a_channel_may_be_just_its_source(dry_run):
    assert '"S3Uri": "s3://b/data/"' in dry_run("sagemaker", {"channels": {"train": "s3://b/data/"}})


def test_a_flag_beside_its_key_is_called_a_flag(command, project):
    project.file.write_text("trainingInput:\n  scaleTier: BASIC\n  -- scaleTier: BASIC")
    assert "`-- scaleTier` is written like a command-line flag" in command("check", project.file, status=2)


def test_a_job_is_not_looked_for_under_a_variable_that_is_not_set(command, project, tool):
    tool("squeue", "")
    file = project.write(dir="$ABSENT/run")
    assert "is not running" in command("submit", file, "--on", "slurm", "--stop")
    file = project.write(code="$ABSENT/code")
    assert "code has $ABSENT" in command("submit", file, "--on", "slurm", "--stop", status=2)
