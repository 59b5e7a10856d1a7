"""Hosts whose torchrun line names an etcd server learn from it which of them is first."""

import re
import subprocess
import urllib.request

import pytest

from support.hosts import EVERY_SAVE, SECRET
from support.processes import SCRIPTS, free_port, wait_until
from support.schedulers import program

COUNTER = SCRIPTS / "counter.py"
TLS = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
ENDLESS = """
import os, time, numpy, reknit
with reknit.Run({"weights": numpy.zeros(1)}, save_every=5) as run:
    for step in run.steps(10**6):
        print("training on", os.environ["WORLD_SIZE"])
        time.sleep(0.2)
"""


def start_etcd(machine, url, *flags):
    etcd = machine.command(
        *(program("etcd"), "--data-dir=etcd", "--unsafe-no-fsync", "--election-timeout=100"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}", "--heartbeat-interval=10"),
        *(f"--listen-peer-urls=http://127.0.0.1:{free_port()}", *flags),
    )
    etcd.expect("ready to serve client requests")
    return etcd


def held_until(gate):
    wait = f"while not os.path.exists('{gate}'): print('held'); time.sleep(0.2)"
    return [COUNTER, *EVERY_SAVE, "--at", 12, wait]


def last_ranks(agents):
    return sorted(int(re.search(r"(\d)\] ended at 30", each.finish())[1]) for each in agents)


def test_hosts_meet_through_an_etcd_that_starts_late_and_never_sees_the_secret(launch, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    line = ["--nnodes=2", "--rdzv-backend=etcd", f"--rdzv-endpoint={address}", "--rdzv-id=a/b c", "--dir=run"]
    agents = [launch.run(*line, *held_until(tmp_path / "gate"), REKNIT_TOKEN=SECRET) for _ in range(2)]
    agents[0].expect(f"etcd at {address}: nothing listens")
    etcd = start_etcd(launch, f"http://{address}", "--enable-v2")
    for agent in agents:
        agent.expect(r"\] held")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    stored = direct.open(f"http://{address}/v2/keys?recursive=true").read().decode()
    assert re.fullmatch(r"127\.0\.0\.1:\d+", " ".join(re.findall('"value":"(.*?)"', stored)))
    assert SECRET not in stored
    etcd.close()
    (tmp_path / "gate").touch()
    assert last_ranks(agents) == [0, 1]


@pytest.mark.slow
def test_an_etcd_without_the_v2_api_is_refused_with_the_remedy(launch):
    start_etcd(launch, f"http://127.0.0.1:{(port := free_port())}", "--enable-v2=false")
    line = ["--nnodes=2", "--rdzv-backend=etcd-v2", f"--rdzv-endpoint=localhost:{port}", COUNTER]
    assert "--enable-v2" in launch.run(*line, REKNIT_TOKEN=SECRET).finish(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "files"),
    [
        ("etcd", "cacert=cert.pem,cert=cert.pem,key=key.pem"),
        ("etcd-v2", "ca_cert=cert.pem,ssl_cert=cert.pem,ssl_cert_key=key.pem"),
    ],
)
def test_each_backend_has_its_names_for_the_certificates(launch, tmp_path, backend, files):
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *TLS.split()]
    subprocess.run(make, check=True, capture_output=True, cwd=tmp_path)
    address = f"127.0.0.1:{free_port()}"
    flags = "--enable-v2 --cert-file=cert.pem --key-file=key.pem --trusted-ca-file=cert.pem"
    start_etcd(launch, f"https://{address}", *flags.split(), "--client-cert-auth")
    line = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint={address}", "--dir=run"]
    stranger = launch.run(*line, "--rdzv-conf=protocol=https", COUNTER, REKNIT_TOKEN=SECRET)
    assert "certificate verify failed" in stranger.finish(2)
    line.append(f"--rdzv-conf=protocol=https,{files}")
    assert last_ranks([launch.run(*line, COUNTER, REKNIT_TOKEN=SECRET) for _ in range(2)]) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["2", "1:2"])
def test_the_first_host_is_replaced_at_another_address_twice(network, nodes):
    start_etcd(network.boot(7), "http://0.0.0.0:2379", "--enable-v2")
    line = ["run", f"--nnodes={nodes}", "--rdzv-backend=etcd-v2", "--rdzv-endpoint=node7"]
    line += ["--dir", network.folder / "run", network.launch.script(ENDLESS)]
    machine = network.boot(0)
    machine.reknit(*line).expect("1 more of the 2 hosts")
    survivor = network.boot(1).reknit(*line)
    wait_until(lambda: list(network.folder.glob("run/manifests/*.json")))
    for index in 2, 3:
        machine.power_off()
        first = (machine := network.boot(index)).reknit(*line)
        first.expect(r"takes the place of host 0(?s:.*)Resumed from step(?s:.*)training on 2")
        survivor.expect(r"Resumed from step(?s:.*)training on 2")
