"""Real sshd and real Slurm on the hosts of a `Network`."""

import os
import secrets
import shutil
import subprocess

import pytest

from support.processes import wait_until
from support.servers import AWS_ENVIRONMENT

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def program(name):
    if not (path := shutil.which(name, path=_PATH)):
        assert not os.environ.get("CI"), f"CI must install {name}"
        pytest.skip(f"{name} is not installed")
    return path


def _require_root():
    if os.geteuid():
        pytest.skip("sshd and Slurm change users, which a root that is only mapped cannot")


class Sshd:
    """Each host's home is its private disk."""

    def __init__(self, network):
        _require_root()
        self._sshd, folder = program("sshd"), network.folder / "ssh"
        folder.mkdir()
        self.key, self.stranger, self._config = folder / "user", folder / "stranger", folder / "sshd_config"
        for key in self.key, self.stranger, folder / "host":
            subprocess.check_call([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key])
        variables = AWS_ENVIRONMENT | {"HOME": network.disk, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self._config.write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {self.key}.pub\nUsePAM no\nStrictModes no\n"
            "PidFile none\nPasswordAuthentication no\nKexAlgorithms curve25519-sha256\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in variables.items())}\n"
        )
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        self.user_config = folder / "config"
        self.user_config.write_text(
            f"Host stranger\n HostName node1\n IdentityFile {self.stranger}\n"
            "Host second\n HostName node1\n"
            f"Host * !stranger\n IdentityFile {self.key}\n"
            f"Host *\n UserKnownHostsFile {folder}/known\n IdentitiesOnly yes\n IdentityAgent none\n"
        )

    def serve(self, machine):
        machine.call("mount", "-t", "tmpfs", "tmpfs", "/run")
        machine.call("mkdir", "/run/sshd")
        machine.command(self._sshd, "-D", "-e", "-f", self._config).expect("Server listening on 0.0.0.0")
        return machine


class Slurm:
    """The `login` node is also the controller. By default it is the first of the `machines`."""

    def __init__(self, network, machines, login=None, more=""):
        _require_root()
        self.login, folder = login or machines[0], network.folder / "slurm"
        folder.mkdir()
        (folder / "key").write_bytes(secrets.token_bytes(64))
        nodes = f"node[0-{len(machines) - 1}]"
        settings = f"""
            ClusterName=test
            SlurmctldHost={self.login.name}
            SlurmUser=root
            AuthInfo=socket={folder}/munge,cred_expire=5
            StateSaveLocation={folder}/state
            SlurmdSpoolDir=/run/slurmd
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0
            SelectType=select/cons_tres
            GresTypes=gpu
            NodeName={nodes} CPUs=2 Gres=gpu:2
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            PartitionName=main Nodes={nodes} Default=YES State=UP GraceTime=20 PriorityTier=1
            PartitionName=urgent Nodes={nodes} State=UP PriorityTier=2 PreemptMode=OFF
            {more}
        """
        (folder / "slurm.conf").write_text("\n".join(map(str.strip, settings.splitlines())))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")  # Any device will do.
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self.login.command(
            program("munged"), "-F", "--force", *(f"--{k}={folder / v}" for k, v in files.items())
        )
        wait_until((folder / "munge.pid").exists)
        self.login.command(program("slurmctld"), "-D", **self.environment).expect("Running as primary")
        for machine in machines:
            self.serve(machine)
        wait_until(lambda: self.call("sinfo", "--noheader", "--states=idle", "--format=%N").strip() == nodes)

    def serve(self, machine):
        machine.call("mount", "-t", "tmpfs", "tmpfs", "/run")  # A socket's path must be short.
        machine.command(program("slurmd"), "-D", **self.environment)
        return machine

    def call(self, *command):
        return self.login.call("env", f"SLURM_CONF={self.environment['SLURM_CONF']}", *command)

    def reknit(self, *arguments):
        return self.login.reknit(*arguments, **self.environment, REKNIT_TOKEN="")
