"""The event log on its way from a local tier to the directory."""

from reknit.events import types
from reknit.events.forwarding import ForwardingStore, forward_leftovers
from reknit.events.segments import LogListing, SegmentWriter
from reknit.storage import Unavailable

from support.tiers import Objects, Watched

METRICS = "tensorboard/events.out.tfevents.1.000000.0123abcd"


class Log:
    def __init__(self):
        self.tier, self.directory, self.is_down = Objects("tier"), Objects("directory"), False
        self.store = ForwardingStore(self.tier, lambda: Watched(self.directory, self._ask))
        self._writer = SegmentWriter(self.store)

    def write(self, numbers):
        for number in numbers:
            self._writer.append([types.Noted(str(number))])
            self._writer.delete_merged()

    def write_through_an_outage(self):
        self.write(range(3))
        self.store.flush(30)
        self.is_down = True
        self.write(range(3, 40))
        self.store.put(METRICS, b"metrics")

    def check_all_arrived(self):
        assert [int(each.text) for each in LogListing(self.directory).events()] == list(range(40))
        assert self.directory.objects[METRICS] == b"metrics"
        assert METRICS not in self.tier.objects

    def _ask(self, action, key, request):
        if self.is_down:
            raise Unavailable("The directory is down.")
        return request()


def test_the_directory_catches_up_after_an_outage():
    log = Log()
    log.write_through_an_outage()
    log.is_down = False
    log.store.close(30)
    log.check_all_arrived()
    assert log.directory.list("events") == log.tier.list("events")


def test_what_a_job_left_behind_arrives_once():
    log = Log()
    log.write_through_an_outage()
    log.store.close(30)
    for _ in range(2):
        forward_leftovers(log.tier, log.directory)
        log.check_all_arrived()
