"""Damages a stored run of each format, and runs all that reads it."""

import io
import json
import re
import shutil
from contextlib import redirect_stdout, suppress

import msgspec
import numpy as np
import pytest
import typer
from fixtures import contents

import reknit
from reknit.checkpoint.format.manifest import digest
from reknit.cli import app
from reknit.cli.checkpoints.inspecting import list_
from reknit.events import rollups, types
from reknit.events.segments import SegmentWriter
from reknit.events.tensorboard import encode_metrics
from reknit.storage import open_store

from support.checkpoints import files, rewrite_manifest
from support.events import read_events, read_metrics, summarize
from support.fuzzing import damaged, edited, example, fuzz
from support.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = [FIXTURES / f"format-{n}" / name for n in (1, 2) for name in ("plain", "plain", "sharded", "disks/0")]
EVENTS = msgspec.inspect.type_info(types.AnyEvent)


@pytest.fixture(scope="module")
def command():
    """Runs `reknit ...` in this process. It may only fail with an error of reknit's."""
    main = typer.main.get_command(app).main

    def run(*arguments):
        with suppress(reknit.ReknitError), redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            main(list(map(str, arguments)), standalone_mode=False)

    return run


def renew(directory, source):
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(source, directory)


def read_checkpoints(directory, command):
    for name in "list", "show", "verify":
        command("checkpoints", name, directory)
    command("checkpoints", "export", directory, directory / "model.safetensors", "--rank", 0)
    command("status", directory)
    state = {"table": np.zeros((2, 3), np.int16), "notes": None}
    with suppress(reknit.ReknitError), reknit.Checkpoints(directory) as checkpoints:
        return checkpoints.restore(state) and state


def test_damage_to_any_file_gives_the_saved_state_or_an_error(directory, command):
    def check(random):
        renew(directory, random.choice(RUNS))
        path = random.choice(sorted(each for each in directory.glob("*/*") if each.parent.name != "events"))
        is_json = path.suffix in (".json", ".index") or path.parent.name == "seats"
        path.write_bytes(
            (edited if is_json and random.random() < 0.5 else damaged)(path.read_bytes(), random)
        )
        if state := read_checkpoints(directory, command):
            np.testing.assert_equal(state, contents.plain())

    fuzz(check, 20)


def edit_shard(directory, manifest, random):
    shard = random.choice(manifest["shards"])
    line = random.choice([shard["packs"], *(each["table"] for each in shard["sections"] * 3)])
    data = (directory / shard["key"]).read_bytes()
    new = random.choice([edited, edited, edited, damaged])(data[line[0] :][: line[1]], random)
    (directory / shard["key"]).write_bytes(data + new)
    line[:] = len(data), len(new), digest(new)


def test_any_manifest_or_shard_with_a_valid_hash_is_read_or_refused(directory, command):
    def check(random):
        def change(manifest):
            if manifest.get("shards") and random.random() < 0.5:
                edit_shard(directory, manifest, random)
            else:
                new = json.loads(edited(json.dumps(manifest), random))
                manifest.clear()
                manifest.update(new if isinstance(new, dict) else {})

        renew(directory, random.choice(RUNS))
        rewrite_manifest(files(directory, "manifests")[-1], change)
        read_checkpoints(directory, command)

    fuzz(check, 40)


def test_an_impossible_time_or_size_in_a_manifest_is_shown_as_such(directory, capsys):
    def change(manifest):
        manifest["time"] = 1e308
        for pack in manifest["packs"].values():
            pack["size"] = 2**64 - 1

    renew(directory, FIXTURES / "format-1" / "plain")
    rewrite_manifest(files(directory, "manifests")[-1], change)
    list_(str(directory))
    assert re.search("an impossible time.*DAMAGED", capsys.readouterr().out)


def test_an_impossible_number_of_ranks_does_not_overflow(directory):
    renew(directory, FIXTURES / "format-1" / "plain")
    rewrite_manifest(files(directory, "manifests")[-1], lambda each: each.update(world_size=2**64 - 1))
    assert reknit.Checkpoints(directory).restore({"table": np.zeros((2, 3), np.int16), "notes": None}) == 1


def test_any_event_log_has_a_status_and_a_report(directory, command, monkeypatch):
    """Events have no hash, so damage can leave a line that is well formed."""
    monkeypatch.setattr(rollups, "_WORTH_SEGMENTS", 1)

    def check(random):
        renew(directory, random.choice([each for each in RUNS if (each / "events").exists()]))
        for path in random.choices(files(directory, "events"), k=2):
            lines = path.read_bytes().splitlines() or [b""]
            at = random.randrange(len(lines))
            with suppress(ValueError, RecursionError):  # The first round has damaged this line.
                lines[at] = random.choice([edited, damaged])(lines[at], random)
            for _ in range(random.randint(0, 4)):
                lines.insert(random.randint(0, len(lines)), json.dumps(example(EVENTS, random)).encode())
            path.write_bytes(b"\n".join(lines))
        SegmentWriter(store := open_store(directory)).append([types.Alive()])
        rollups.roll_up(store)
        for path in directory.glob("events/rollup-*") if random.random() < 0.5 else ():
            path.write_bytes(damaged(path.read_bytes(), random))
        assert repr(rollups.read_status(store, 0)) == repr(summarize(read_events(store), 0))
        command("status", directory, *["--json"] * random.randint(0, 1))
        if random.random() < 0.3:  # It is slow.
            command("report", directory, "-o", directory / "report.html")

    fuzz(check, 30)


def test_damaged_metrics_are_left_out(directory):
    store, logged = open_store(directory), {step: step / 4 for step in range(1, 9)}
    key, sound = encode_metrics([types.Measured([(n, 0.0, {"loss": str(v)}) for n, v in logged.items()])])

    def check(random):
        store.put(key, damaged(sound, random))
        assert read_metrics(store).get("loss", {}).items() <= logged.items()

    fuzz(check, 100)
