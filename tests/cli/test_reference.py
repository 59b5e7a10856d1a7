"""docs/reference.md lists exactly what is public, so a change to either shows here."""

import inspect
import re

import pytest
import typer

import reknit
from reknit.cli import app
from reknit.config.job import SETTINGS
from reknit.config.platform_specs import SPECS
from reknit.events.status import Restart, Status

from support.processes import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
KEYS = SETTINGS.keys()


def rows(start, end):
    """The words in backticks of each row's cells, between two headings."""
    section = PAGE.partition(f"## {start}")[2].partition(f"## {end}")[0]
    lines = (line for line in section.splitlines() if line.startswith("|") and "`" in line)
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:]] for line in lines]


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def commands(group, words):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{words} {name}")
        else:
            flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
            yield f"{words} {name}", [flag for flag in flags if flag.startswith("-")]


def test_every_public_name_is_there_with_its_signature(directory):
    pytest.importorskip("tensorflow")
    (lines := directory.with_suffix(".txt")).write_text("a line\n")
    objects = {
        "Run": reknit.Run({}, directory=directory),
        "Checkpoints": reknit.Checkpoints(directory),
        "Records": reknit.Records(lines, global_batch_size=1, index_dir=directory),
        "torch.Batches": reknit.torch.Batches([0], global_batch_size=1),
    }
    public = {name: getattr(reknit, name) for name in reknit.__all__}
    for module in "lightning", "tensorflow", "torch", "transformers":
        home = getattr(reknit, module)
        public |= {f"{module}.{name}": getattr(home, name) for name in home.__all__}
    for owner, each in objects.items():
        public |= {f"{owner}.{name}": getattr(each, name) for name in dir(each) if not name.startswith("_")}
    actual = {
        name + signature(value) if callable(value) and not name.endswith("Error") else name
        for name, value in public.items()
    }
    assert {name for row in rows("`Run`", "Commands") for name in row[0]} == actual


def test_every_command_is_there_with_its_options():
    actual = dict(commands(typer.main.get_command(app), "reknit"))
    assert {row[0][0]: row[1] for row in rows("Commands", "JSON")} == actual


def test_every_key_of_status_is_there():
    status, failure = rows("Keys of the status", "Keys of a"), rows("Keys of a failure", "Keys of the")
    assert {key for row in status for key in row[0]} == set(Status.__struct_fields__)
    assert {key for row in failure for key in row[0]} == set(Restart.__struct_fields__)


def test_every_key_is_there_and_each_flag_has_a_key_of_its_name():
    assert {key for row in rows("Job files", "Environment") for key in row[0]} == KEYS | SPECS.keys()
    flags = dict(commands(typer.main.get_command(app), "reknit"))["reknit run"]
    settings = {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")}
    assert settings - KEYS == {"job", "no_evaluator", "warm"}


@pytest.mark.parametrize("platform", SPECS)
def test_every_key_of_a_section_is_on_its_page(platform):
    page = (ROOT / "docs" / f"{'submitting' if platform in ('ssh', 'slurm') else platform}.md").read_text()
    assert (keys := SPECS[platform].model_fields)
    assert not [key for key in keys if f"`{key}`" not in page]
