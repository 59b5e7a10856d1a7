"""What a job's event log says."""

import re
from contextlib import closing

from reknit.events import types
from reknit.events.segments import read_log
from reknit.events.series import MetricSeries
from reknit.events.status import StatusBuilder
from reknit.events.tensorboard import read_scalars
from reknit.storage import open_store


def read_events(store):
    return read_log(store, lambda log: list(log.events()))


def summarize(events, now):
    builder = StatusBuilder()
    builder.add_all(events)
    return builder.finish(now)


def read_metrics(store):
    with closing(MetricSeries(read_scalars(store), most=1000)) as series:
        return {name: dict(zip(*series.points(name), strict=True)) for name in series.kept}


def events_in(directory, kind):
    return [event for event in read_events(open_store(directory)) if isinstance(event, kind)]


def charts_in_report(launch, directory):
    page = directory.with_name("report.html")
    launch.reknit("report", directory, "-o", page).finish()
    return set(re.findall(r'aria-label="(\w+) by step"', page.read_text()))


def restarts_in(directory):
    return events_in(directory, types.Launched)[-1].restarts
