"""A job on three hosts, and the faults that a campaign strikes it with."""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support import servers
from support.checkpoints import flip_bit
from support.network import hosts_flag
from support.processes import SCRIPTS, wait_until

BUCKET_HOST = 3
DISK_BYTES = 200_000_000


class Job:
    """With `in_bucket` it saves to MinIO on a fourth host, and otherwise to the hosts' own disks."""

    def __init__(self, network, framework, *, in_bucket, rescues=""):
        self.rescues = rescues
        self.network = network
        self.framework = framework
        self.machines = [self.equip(network.boot(index)) for index in range(3)]
        self.bucket_host = in_bucket and self._start_minio()
        self.agents = {}
        self.all_agents = []
        self.struck = set()
        """Hosts whose agent may have exited, and is to be started again."""

    def equip(self, machine):
        machine.call("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "disk", self.network.disk)
        return machine

    def disk(self, host):
        return Path(f"/proc/{self.machines[host].first_pid}/root{self.network.disk}")

    def start(self, host, name="run", steps=10**9, pause=0.1):
        directory = f"s3://chaos/{name}" if self.bucket_host else self.network.disk / name
        flags = [
            hosts_flag(self.machines),
            "--dir",
            directory,
            "--max-restarts",
            50,
            "--log-dir",
            f"logs{host}",
        ]
        script = [SCRIPTS / "chaos_job.py", self.framework, "rows.txt", steps, pause]
        endpoint = f"http://{self.network.ip_of(BUCKET_HOST)}:9000"
        self.agents[host] = self.machines[host].reknit(
            "run", *flags, *script, AWS_ENDPOINT_URL=endpoint, CHAOS_RESCUES=self.rescues
        )
        self.all_agents.append(self.agents[host])

    def committed(self):
        """The newest step whose manifest is everywhere that it belongs."""
        roots = [self.bucket_host.storage / "chaos"] if self.bucket_host else map(self.disk, range(3))
        listings = [{each.stem for each in root.glob("run/manifests/*.json")} for root in roots]
        return max((int(name.rpartition("-")[2]) for name in set.intersection(*listings)), default=0)

    def processes(self, host):
        return [each for each in self.machines[host].processes() if "python" in _command(each)[0]]

    def signal_agent(self, host, number):
        def send():
            agents = [each for each in self.processes(host) if _command(each)[2:5] == ["-m", "reknit", "run"]]
            with suppress(psutil.Error, IndexError):
                agents[0].send_signal(number)
                return True

        self.await_(send)
        self.struck.add(host)

    def signal_worker(self, host, name):
        """The one that lives now, or else the next."""

        def send():
            pids = re.findall(r"Started.* is pid (\d+)", self.agents[host].output)
            command = f"kill -{name} {pids and pids[-1]} 2> /dev/null && echo hit || true"
            return pids and "hit" in self.machines[host].call("bash", "-c", command)

        self.await_(send)

    def await_(self, condition):
        wait_until(lambda: self.revive() or condition())

    def revive(self):
        for host, agent in self.agents.items():
            if agent.has_ended:
                assert host in self.struck, f"the agent of host {host} ended by itself"
                self.struck.remove(host)
                self.start(host)

    def _start_minio(self):
        machine = self.network.boot(BUCKET_HOST)
        (machine.storage / "chaos").mkdir()
        keys = {"MINIO_ROOT_USER": servers.USER, "MINIO_ROOT_PASSWORD": servers.PASSWORD}
        machine.command(
            "minio", "server", machine.storage, MINIO_UPDATE="off", MINIO_BROWSER="off", **keys
        ).expect("API:")
        return machine


def _command(process):
    with suppress(psutil.Error):
        return process.cmdline() or [""]
    return [""]


# Each fault returns patterns for what the job must say of it. The first is for the cause.


def kill_worker(job, host, random):
    job.signal_worker(host, "KILL")
    return [rf"reknit: rank {host} on node{host}\b.*: killed by SIGKILL"]


def stop_worker(job, host, random):
    job.signal_worker(host, "STOP")
    return [rf"reknit: rank {host} on node{host}\b.*: stopped by a signal"]


def preempt(job, host, random):
    job.signal_agent(host, signal.SIGTERM)
    return [f"Host {host} got SIGTERM"]


def kill_agent(job, host, random):
    job.signal_agent(host, signal.SIGKILL)
    return _lost(host)


def wipe_host(job, host, random):
    job.struck.add(host)
    job.machines[host] = job.equip(job.network.replace(job.machines[host]))
    return _lost(host)


def partition(job, host, random):
    job.machines[host].unplug()
    time.sleep(random.uniform(9, 12))  # How long it lasts is part of the fault.
    job.machines[host].plug_in()
    return _lost(host)


def outage(job, host, random):
    job.bucket_host.unplug()
    time.sleep(random.uniform(3, 12))
    job.bucket_host.plug_in()
    return []  # A short one passes without a word, and a process warns once a minute at most.


def fill_disk(job, host, random):
    filler = job.disk(host) / "filler"
    if "reknit: Plan" not in job.agents[host].output:  # Its checks will refuse to start.
        job.struck.add(host)
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        until = time.monotonic() + random.uniform(3, 6)
        while time.monotonic() < until:  # It also takes what pruning frees.
            with suppress(OSError):
                file.write(bytes(1 << 20))
                continue
            time.sleep(0.005)
    filler.unlink()
    return ["No space left"]


def flip_bits(job, host, random):
    """In all of one host's packs and manifests, and then a restore has to read them."""
    job.signal_worker(host, "STOP")  # Or a new commit could take their place.
    patterns = "run/packs/*.pack", "run/shards/*.jsonl", "run/manifests/*.json"
    for file in [file for pattern in patterns for file in job.disk(host).glob(pattern)]:
        with suppress(FileNotFoundError):
            flip_bit(file, random.randrange(file.stat().st_size))
    return [*kill_worker(job, host, random), rf"was damaged on node{host}:7700, and is repaired"]


def _lost(host):
    return [rf"reknit: host {host} \(node{host}:7700\) was lost"]


ANYWHERE = [kill_worker, kill_worker, stop_worker, preempt, kill_agent, partition]
OF_A_WHOLE_HOST = [kill_agent, wipe_host, partition]
DESTRUCTIVE = [wipe_host, flip_bits]
