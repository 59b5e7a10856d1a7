"""Reads job files, and writes the one that a platform's hosts get."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from reknit import units
from reknit.config.expansion import escape, expand
from reknit.config.job import PATHS, SETTINGS, Section, parse_setting
from reknit.config.platform_specs import SPECS, ChannelSpec
from reknit.config.values import explain
from reknit.config.yaml_source import YamlEntry, YamlSource, find, not_a_mapping
from reknit.errors import ConfigError
from reknit.text import printable

_OTHER_NAMES = {
    "workers": "workers_per_host",
    "n": "workers_per_host",
    "environment": "env",
    "directory": "dir",
    "nodes": "host_count",
    "instance_count": "host_count",
    "gpus": "gpus_per_host",
    "time": "time_limit",
    **dict.fromkeys(("partition", "account", "qos", "constraint", "mem", "cpus_per_task"), "options"),
    "k8s": "kubernetes",
}


def read_job_file(path: Path, on: str = "", unused: Collection[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that are right, as arguments for `Job`, and every mistake with its place.

    A variable need not be set in the settings that are `unused`, or in sections other than `on`.
    """
    return read_job(YamlSource(path), on, unused)


def read_job(
    source: YamlSource, on: str = "", unused: Collection[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    if source.root is None:
        raise ConfigError(
            f"{source.path} is empty. A job file starts with a line such as `script: train.py`."
        )
    entries = list(_known_entries(source, source.root, "A job file", [*SETTINGS, *SPECS]))
    sections = {
        entry.name: section
        for entry in entries
        if entry.name in SPECS and (section := _read_section(source, entry, on, unused))
    }
    if on in sections:  # Its tables add to those of the file, and its other settings replace them.
        unused = [
            *unused,
            *(key for key, each in sections[on].overrides.items() if not isinstance(each, dict)),
        ]
    settings = _read_settings(source, [each for each in entries if each.name in SETTINGS], unused)
    return settings | ({"sections": sections} if sections else {}), source.problems


def _read_settings(source: YamlSource, entries: list[YamlEntry], unused: Collection[str]) -> dict[str, Any]:
    """Return the settings that are right. Each is validated alone, so that later checks can use the rest."""
    settings = {}
    for entry in entries:
        name = entry.name
        value, unset = _load(source, entry, is_used=name not in unused)
        try:
            settings[name] = parse_setting(name, value, source.path)
        except ValidationError as invalid:
            for error in [] if unset else invalid.errors():
                _report(source, entry, name, error)
            wrong = {error["loc"][0] for error in invalid.errors() if error["loc"]}
            if wrong and isinstance(value, dict):
                rest = {key: each for key, each in value.items() if key not in wrong}
                settings[name] = parse_setting(name, rest, source.path)
        if name in ("script", "module") and {"script", "module"} <= settings.keys():
            source.report(entry.value, "has both `script` and `module`. Keep one.")
    return settings


def _load(source: YamlSource, entry: YamlEntry, *, is_used: bool) -> tuple[Any, list[str]]:
    """Return an entry's value with its variables expanded, and those that are not set."""
    value, unset = expand(entry.name, source.load(entry.value))
    for each in unset if is_used else []:
        source.report(
            entry.value, f"{entry.name} has {each}, which is not set. For that text, write ${each}."
        )
    return value, unset


def _read_section(source: YamlSource, section: YamlEntry, on: str, unused: Collection[str]) -> Section | None:
    """Return a platform's section, or None if its own keys have mistakes. It may also repeat any setting."""
    model = SPECS[section.name]
    entries = list(_known_entries(source, section.value, section.name, [*model.model_fields, *SETTINGS]))
    own = {each.name: each for each in entries if each.name in model.model_fields}
    is_used, others = section.name == on, [each for each in entries if each.name not in own]
    overrides = _read_settings(source, others, unused if is_used else SETTINGS)
    loaded = {name: _load(source, each, is_used=is_used) for name, each in own.items()}
    try:
        spec = model.model_validate({name: value for name, (value, _) in loaded.items()})
    except ValidationError as invalid:
        absent = []
        for error in invalid.errors():
            name, error["loc"] = str(error["loc"][0]), error["loc"][1:]
            if name not in own:
                absent.append(f"`{name}`")
            elif not loaded[name][1]:
                _report(source, own[name], f"{section.name}.{name}", error)
        if absent:
            source.report(section.key, f"{section.name} also needs {', '.join(sorted(absent))}.")
        return None
    return Section(spec, overrides)


def _report(source: YamlSource, entry: YamlEntry, name: str, error: ErrorDetails) -> None:
    """Report pydantic's error about the setting `name` at its place, in reknit's own words."""
    path = error["loc"]
    found, what = find(entry, path), ".".join([name, *(step for step in path if isinstance(step, str))])
    match error["type"]:
        case "extra_forbidden":  # Only a channel's keys are not checked by `_known_entries`.
            source.report(found.key, _unknown_key(found.name, ChannelSpec.model_fields))
        case "missing":
            source.report(found.value, f"{what.rpartition('.')[0]} also needs `{path[-1]}`.")
        case "dict_type" | "model_type":
            source.report(found.value, not_a_mapping(what))
        case _:
            is_item = path and isinstance(path[-1], int)
            source.report(found.value, explain(error, f"each of {what}" if is_item else what))


def _known_entries(source: YamlSource, node: yaml.Node, what: str, keys: list[str]) -> Iterator[YamlEntry]:
    for entry in source.entries(node, what, lambda name: name.replace("-", "_")):
        if entry.name not in keys:
            source.report(entry.key, _unknown_key(entry.name, keys))
        elif not entry.is_blank:
            yield entry


def _unknown_key(name: str, keys: Collection[str]) -> str:
    other = _OTHER_NAMES.get(name, "")
    hint = units.did_you_mean(other if other in keys else name, keys) or f" The keys are {', '.join(keys)}."
    return f"unknown key {name!a}.{hint}"


def write_job(settings: Mapping[str, Any], move: Callable[[str], str]) -> bytes:
    """Return a job file that reads back as `settings`, with each path put through `move`."""
    plain: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "hosts":
            plain[key] = [host.address for host in value]
        elif key == "inputs":
            plain[key] = {name: _unicode(move(location)) for name, location in value.items()}
        elif isinstance(value, float):
            plain[key] = f"{value:.3f}".rstrip("0").rstrip(".") + "s"
        else:
            plain[key] = _unicode(move(value) if key in PATHS else value)
        plain[key] = escape(key, plain[key])
    return yaml.dump(plain, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=1 << 20).encode()


class _Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        """Quote unprintable text, or some of Unicode's line breaks would come back as spaces."""
        assert isinstance(self.event, yaml.ScalarEvent)
        return super().choose_scalar_style() if self.event.value.isprintable() else '"'


def _unicode(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unicode(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_unicode(each) for each in value]
    return printable(os.fsencode(value)) if isinstance(value, str) else value
