"""A seeded campaign of faults. CHAOS_FAULTS is their number in each job, and CHAOS_SEED picks them."""

import os
import re
import shutil
import threading
import time
from collections import Counter
from random import Random
from typing import NamedTuple

import pytest

from support import chaos
from support.processes import ROOT, wait_until

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 4)), os.environ.get("CHAOS_SEED", "0")
RESULT = r"after (\d+) steps: weights (\w+), records (\w+)"
CAUSE = re.compile(r"^reknit: (?:rank \d on|the job on|host \d \().*", re.MULTILINE)
NEVER_SAID = "Falling back", "The grace period is over"


class Blow(NamedTuple):
    fault: object
    host: int
    moment: str
    seed: float


def plan_strike(random, most, *, in_bucket):
    """One fault on a calm job, and perhaps more while it recovers. At most one destroys a copy."""
    harmless = [*chaos.ANYWHERE, chaos.outage if in_bucket else chaos.fill_disk]
    destructive, blows = [chaos.wipe_host] if in_bucket else chaos.DESTRUCTIVE, []
    while not blows or (len(blows) < most and random.random() < 0.5):
        fault = random.choice(harmless + destructive)
        destructive = [] if fault in destructive else destructive
        if not blows:
            moment = random.choice(["step", "save"])
        elif len(blows) == 1 and blows[0].fault not in (chaos.outage, chaos.fill_disk):
            moment = random.choice(["recovery", "restore", "restore"])
        else:
            moment = "recovery"
        blows.append(Blow(fault, random.randrange(3), moment, random.random()))
    return blows


class Campaign:
    def __init__(self, job, folder):
        self.job = job
        self.tally = Counter()
        self._folder = folder
        self._marks = {}
        self._floors = []
        """Before each fault: the time, and the step that was committed by then."""

    def strike(self, blows):
        self._marks = {agent: len(agent.output) for agent in self.job.all_agents}
        for blow in blows:
            if blow.moment in ("save", "restore"):
                (self._folder / blow.moment).touch()
        if any(blow.fault is chaos.flip_bits for blow in blows):
            (self._folder / "flipped").touch()
        expected = [self._deal(blow) for blow in blows]
        for pattern in expected[0] if len(blows) == 1 else ():
            self._await_news(pattern)
        self.settle()
        (self._folder / "flipped").unlink(missing_ok=True)
        self._check_causes(blows, [patterns[0] for patterns in expected if patterns])

    def settle(self):
        """Until new commits have taken the place of all that a fault may have damaged."""
        for _ in range(4):
            before = self.job.committed()
            self.job.await_(lambda: self.job.committed() > before)  # noqa: B023
        self.job.struck.clear()
        output = "".join(agent.output for agent in self.job.all_agents)
        assert not re.search("|".join(NEVER_SAID), output)
        resumes = re.findall(r"went on from (\d+) at (\S+)\n", output)
        assert resumes
        for step, when in resumes:
            floor = max((floor for since, floor in self._floors if since < float(when)), default=0)
            assert int(step) >= floor, "a committed checkpoint was lost"

    def _deal(self, blow):
        random = Random(blow.seed)  # Its own, since how much a fault draws depends on timing.
        if blow.moment in ("save", "restore"):
            self._await_news(f"held in a {blow.moment}")
            threading.Timer(0.5, (self._folder / blow.moment).unlink).start()
        else:
            time.sleep(random.uniform(0, 1.5))
        self.job.revive()
        floor = self.job.committed()
        self._floors.append((time.monotonic(), floor))
        print(
            f"{time.strftime('%X')} {blow.fault.__name__} on host {blow.host}, in a {blow.moment}", flush=True
        )
        self.tally.update([blow.fault.__name__, f"in a {blow.moment}"])
        return blow.fault(self.job, blow.host, random)

    def _check_causes(self, blows, causes):
        """One that was injected is named, and no other. A host that is cut off cannot tell who is."""
        if any(blow.fault not in (chaos.outage, chaos.fill_disk) for blow in blows):
            assert re.search("|".join(causes), self._news()), f"none of {causes} was named"
        cut_off = {blow.host for blow in blows if blow.fault in chaos.OF_A_WHOLE_HOST}
        for witness in (agent for host, agent in self.job.agents.items() if host not in cut_off):
            for named in CAUSE.findall(witness.output, self._marks.get(witness, 0)):
                assert any(re.match(each, named) for each in causes), f"not one of {causes}: {named}"

    def _await_news(self, pattern):
        print(f"waiting for {pattern!r}", flush=True)
        self.job.await_(lambda: re.search(pattern, self._news()))

    def _news(self):
        return "".join(agent.output[self._marks.get(agent, 0) :] for agent in self.job.all_agents)


def test_the_words_that_the_campaign_looks_for_are_still_in_use():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert all(words in source for words in NEVER_SAID)


@pytest.mark.timeout(600 + 120 * FAULTS)
@pytest.mark.parametrize(
    ("framework", "storage", "rescues"),
    [
        pytest.param("torch", "disks", "", marks=pytest.mark.slow),
        pytest.param("torch", "bucket", "rescues", marks=pytest.mark.slow),
        pytest.param("fit", "disks", "", marks=pytest.mark.slow),
        ("keras", "bucket", "rescues"),
    ],
)
def test_no_fault_changes_the_result(network, tmp_path, framework, storage, rescues):
    if storage == "bucket" and not shutil.which("minio"):
        assert not os.environ.get("CI"), "the campaign needs minio on the PATH"
        pytest.skip("minio is not on the PATH")
    random = Random(f"{SEED} {framework} {storage}")
    rows = (" ".join(f"{random.random():.3f}" for _ in range(8)) for _ in range(1000))
    (tmp_path / "rows.txt").write_text("\n".join(rows))
    job = chaos.Job(network, framework, in_bucket=storage == "bucket", rescues=rescues)
    campaign, left = Campaign(job, tmp_path), FAULTS
    try:
        for host in range(3):
            job.start(host)
        campaign.settle()
        while left:
            campaign.strike(blows := plan_strike(random, left, in_bucket=storage == "bucket"))
            left -= len(blows)
    finally:
        for number, agent in enumerate(job.all_agents):
            (tmp_path / f"agent{number}.log").write_text(agent.output)
    (tmp_path / "enough").touch()
    results = [re.search(RESULT, agent.finish()).groups() for agent in job.agents.values()]
    wait_until(lambda: not any(map(job.processes, range(3))), timeout=30)
    if not job.bucket_host:
        job.machines[0].reknit("report", network.disk / "run").finish()

    for host in range(3):
        job.start(host, "calm", steps=results[0][0], pause=0)
    assert [re.search(RESULT, agent.finish()).groups() for agent in job.agents.values()] == results
    first_host = "".join(agent.output for agent in job.all_agents if "[rank 0]" in agent.output)
    campaign.tally.update(re.findall("rescued from a survivor|a snapshot in memory", first_host))
    assert campaign.tally["rescued from a survivor"] or not rescues or FAULTS < 20
    print("survived:", dict(sorted(campaign.tally.items())))
