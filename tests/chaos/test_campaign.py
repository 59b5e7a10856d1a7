"""A seeded campaign of faults. CHAOS_FAULTS is their number in each job, and CHAOS_SEED picks them."""

import os
import re
import shutil
import time
from random import Random

import pytest

from support import chaos
from support.processes import wait_until

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 4)), os.environ.get("CHAOS_SEED", "0")
RESULT = r"after (\d+) steps: weights (\w+), records (\w+)"


class Campaign:
    def __init__(self, job, random):
        self.job = job
        self.random = random
        self._marks = {}
        self._floor = 0

    def strike(self, most):
        """One fault on a calm job, and perhaps more while it recovers. Returns how many."""
        job, random = self.job, self.random
        storage = (
            [chaos.outage, chaos.wipe_host] if job.bucket_host else [chaos.fill_disk, *chaos.DESTRUCTIVE]
        )
        faults = [random.choice(chaos.ANYWHERE + storage)]
        while len(faults) < most and random.random() < 0.4:
            faults.append(random.choice(chaos.ANYWHERE + storage[:1]))  # None that destroys a second copy.
        self._floor, self._marks = job.committed(), {agent: len(agent.output) for agent in job.all_agents}
        patterns, cut_off = [], set()
        for fault in faults:
            time.sleep(random.uniform(0, 1.5))
            job.revive()
            print(
                f"{time.strftime('%X')} {fault.__name__} on host {(host := random.randrange(3))}", flush=True
            )
            patterns.append(fault(job, host, random))
            cut_off |= {host} if fault in chaos.OF_A_WHOLE_HOST else set()
        if len(faults) == 1 and patterns[0]:
            self._await(lambda: re.search(patterns[0], self._news()))
        self.settle()
        self._check_no_other_cause(list(filter(None, patterns)), cut_off)
        return len(faults)

    def settle(self):
        """Until new commits have taken the place of all that a fault may have damaged."""
        for _ in range(4):
            before = self.job.committed()
            self._await(lambda: self.job.committed() > before)  # noqa: B023
        self.job.struck.clear()
        resumed = [int(step) for step in re.findall(r"Resumed from step (\d+)", self._news())]
        assert min(resumed, default=self._floor) >= self._floor, "a committed checkpoint was lost"
        assert self.job.committed() > self._floor

    def _check_no_other_cause(self, patterns, cut_off):
        """By each agent that was not struck itself. A host that is cut off cannot tell who is."""
        for witness in (agent for host, agent in self.job.agents.items() if host not in cut_off):
            news = witness.output[self._marks.get(witness, 0) :]
            for cause in re.findall(r"^reknit: (?:rank \d on|the job on|host \d \().*", news, re.MULTILINE):
                assert any(re.match(each, cause) for each in patterns), f"not one of {patterns}: {cause}"

    def _await(self, condition):
        wait_until(lambda: self.job.revive() or condition())

    def _news(self):
        return "".join(agent.output[self._marks.get(agent, 0) :] for agent in self.job.all_agents)


@pytest.mark.timeout(600 + 120 * FAULTS)
@pytest.mark.parametrize(
    ("framework", "storage"), [("torch", "disks"), ("torch", "bucket"), ("fit", "disks"), ("keras", "bucket")]
)
def test_no_fault_changes_the_result(network, tmp_path, framework, storage):
    if storage == "bucket" and not shutil.which("minio"):
        pytest.skip("minio is not on the PATH")
    random = Random(f"{SEED} {framework} {storage}")
    rows = (" ".join(f"{random.random():.3f}" for _ in range(8)) for _ in range(1000))
    (tmp_path / "rows.txt").write_text("\n".join(rows))
    job = chaos.Job(network, framework, in_bucket=storage == "bucket")
    campaign, left = Campaign(job, random), FAULTS
    try:
        for host in range(3):
            job.start(host)
        campaign.settle()
        while left:
            left -= campaign.strike(left)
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
