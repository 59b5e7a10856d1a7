"""Says how what an interrupted script has left in its folder differs from the right answer."""

import json
import struct

from generated.probe import digest


def report_in(folder, rank):
    return json.loads((folder / f"report-{rank}").read_text())


def differences(right, folder, ranks):
    found = []
    for rank in range(ranks):
        expected = [line for _, batches in _processes(right, rank) for line in batches]
        found += [f"Rank {rank}: {each}" for each in _of_records(expected, _processes(folder, rank))]
        ours, theirs = report_in(folder, rank)["results"], report_in(right, rank)["results"]
        names = [name for name in theirs | ours if ours.get(name) != theirs.get(name)]
        found += [f"Rank {rank}: {name} is {ours.get(name)}, not {theirs.get(name)}." for name in names[:6]]
    return found


def missing_from_checkpoint(right, exported):
    """Name the tensors of the right model and optimizers that the exported checkpoint lacks."""
    content = exported.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    spans = [each["data_offsets"] for each in json.loads(content[8:start]).values() if "data_offsets" in each]
    saved = {digest(content[start + first : start + end]) for first, end in spans}
    return [
        f"The last checkpoint lacks the final {name}."
        for name, value in report_in(right, 0)["results"].items()
        if name.startswith(("/model/", "/optimizer")) and value.startswith("tensor ") and value not in saved
    ][:6]


def _processes(folder, rank):
    """Return for each process how many interruptions came before it, and the batches that it trained on."""
    processes = []
    for line in (folder / f"trained-{rank}").read_text().splitlines():
        if line.startswith("process "):
            processes.append((int(line.split()[1]), []))
        else:
            processes[-1][1].append(line)
    return processes


def _of_records(expected, processes):
    """Each process must go through the right batches, with the right losses, from a place already reached."""
    reached = 0
    for number, batches in processes:
        if not batches:
            continue
        starts = [at for at in range(reached + 1) if expected[at : at + 1] == batches[:1]]
        start = starts[-1] if starts else reached
        for at, line in enumerate(batches, start):
            if expected[at : at + 1] != [line]:
                return [f"Batch {at} is {line} after {number} interruptions, not {expected[at : at + 1]}."]
        reached = start + len(batches)
    return [] if reached == len(expected) else [f"It trained on {reached} batches, not {len(expected)}."]
