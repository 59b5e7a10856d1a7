"""A progress bar around a loop changes nothing, also where it is turned off, as on most ranks."""

import functools
import io

import pytest
import rich.progress
import tqdm.auto

import reknit

from support.interrupting import interrupted, undisturbed

BARS = {
    "disabled": functools.partial(tqdm.tqdm, disable=True),
    "auto": functools.partial(tqdm.auto.tqdm, file=io.StringIO()),
    "rich": functools.partial(rich.progress.track, disable=True),
}


@pytest.mark.parametrize("name", ["disabled", pytest.param("auto", marks=pytest.mark.slow), "rich"])
def test_bars_around_epochs_and_counted_batches(directory, name):
    def train(enter, fault):
        seen = []
        with enter({}) as run:
            for epoch in BARS[name](run.epochs(2)):
                for number, batch in enumerate(BARS[name](run.batches("abc")), 1):
                    fault()
                    seen.append((epoch, number, batch))
        return seen

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def over_trange(enter, fault):
    seen = []
    with enter({}) as run:
        for step in tqdm.trange(4, disable=True):
            fault()
            seen.append(step)
            run.advance()
    return seen


def over_track(enter, fault):
    seen = []
    with enter({}) as run:
        for step in rich.progress.track(range(4), disable=True):
            fault()
            seen.append(step)
            run.advance()
    return seen


@pytest.mark.parametrize("train", [over_trange, over_track])
def test_a_bar_over_a_range_around_advance(directory, train):
    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def test_a_bar_in_a_variable_hides_its_range_and_is_refused_at_once(directory):
    def train(enter, fault):
        seen = []
        with enter({}) as run:
            bar = rich.progress.track(range(4), disable=True)
            for step in bar:
                fault()
                seen.append(step)
                run.advance()
        return seen

    with pytest.raises(reknit.ConfigError, match="epochs"):
        interrupted(train, directory, "preempt")
