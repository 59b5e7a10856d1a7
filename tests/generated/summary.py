"""Counts what a campaign has tried and found."""

import re
from collections import Counter


def summarize(scripts, outcomes):
    kinds = {script.seed: script.kind for script in scripts}
    counts = {
        "Scripts": Counter(kinds[each.seed] for each in outcomes),
        "Launchers": Counter(each.launcher for each in outcomes),
        "Interruptions": Counter(signal.split()[0] for each in outcomes for signal in each.signals),
        "Resumed from": sum((Counter(each.resumed_from) for each in outcomes), Counter()),
        "Verdicts": Counter(each.verdict for each in outcomes),
    }
    lines = [f"{name}: {', '.join(f'{n} {key}' for key, n in each.items())}" for name, each in counts.items()]
    reasons = {}
    for each in outcomes:
        if each.verdict == "refused":
            reasons.setdefault(re.sub(r"\d+", "N", each.details[0]), []).append(each.seed)
    lines += [f"{len(seeds)} refused, such as seed {seeds[0]}: {why}" for why, seeds in reasons.items()]
    return "\n".join(lines)
