"""Submits a job as a JobSet, through `kubectl` and the user's own configuration."""

import json
import secrets
import shlex
from contextlib import suppress
from typing import Any

import yaml

from reknit import units
from reknit.arguments import refuse
from reknit.config.platform_specs import Kubernetes
from reknit.errors import EXIT_DONE, EXIT_FAILED, EXIT_PREEMPTED, ConfigError
from reknit.platforms.base import HIDDEN, PlatformError, Submission, already_running, never_submitted
from reknit.platforms.command import call
from reknit.platforms.kubernetes import jobset
from reknit.platforms.kubernetes.jobset import LABEL, Object
from reknit.platforms.kubernetes.pods import PodLogs, conditions_of, is_alive
from reknit.platforms.logs import LogMerger
from reknit.platforms.packaging import bootstrap
from reknit.platforms.packaging.package import Package
from reknit.platforms.packaging.uploaded_code import UploadedCode
from reknit.platforms.polling import WIND_DOWN, poll
from reknit.screen import say
from reknit.storage import is_bucket

_JOBSETS = "jobsets.jobset.x-k8s.io"
_STOPPED = "reknit/stopped"
_POLL_INTERVAL = 3.0
_REMEDIES = {
    "doesn't have a resource type": "The cluster has no JobSet controller. Install it first.",
    "localhost:8080": "kubectl has no cluster to talk to. Set KUBECONFIG, or `context` under `kubernetes:`.",
}


class OnKubernetes:
    def __init__(self, submission: Submission) -> None:
        spec: Kubernetes = submission.spec
        self._submission, self._name = submission.in_containers(*spec.volumes.values()), submission.name
        flags = {"--context": spec.context, "--namespace": spec.namespace}
        self._command = ["kubectl", *(f"{flag}={value}" for flag, value in flags.items() if value)]
        self._selector = f"--selector={LABEL}={self._name}"
        refuse(list(jobset.problems(spec)))

    def review(self) -> list[str]:
        warnings, directory = list(Package(self._submission).warnings()), self._submission.job.dir
        if not (directory and (is_bucket(directory) or self._submission.is_mounted(directory))):
            warnings.append(
                "`dir` is neither a bucket nor on one of the `volumes`, so checkpoints vanish with the pods."
            )
        return warnings

    def describe(self) -> str:
        package, job = Package(self._submission), self._submission.shown_job_file()
        runnable, uploaded = self._pack(package)
        objects = jobset.objects(self._submission, runnable, HIDDEN)
        for parts in (each["data"] for each in objects if "data" in each):
            parts |= {key: f"<{units.size(len(data) * 3 / 4)} of the package>" for key, data in parts.items()}
        lines = [
            f"The package has reknit, {package.describe()}, and this as {bootstrap.JOB}:",
            *(f"  {line}" for line in job.splitlines()),
            *([f"The code is uploaded to {uploaded.location}."] if uploaded else []),
            f"{shlex.join(self._command)} create --filename=-",
        ]
        return (
            "".join(f"# {line}\n" for line in lines)
            + yaml.safe_dump_all(objects, sort_keys=False, width=200).rstrip()
        )

    def start(self) -> None:
        runnable, uploaded = self._pack(package := Package(self._submission))
        objects = jobset.objects(self._submission, runnable, secrets.token_hex(32))
        if earlier := self._jobset():
            if earlier["metadata"].get("labels", {}).get(LABEL) != self._name:
                raise ConfigError(
                    f"There is a JobSet {self._name} that reknit did not make. Give this job another `name`."
                )
            if _status(earlier) is None or self._living_pods():
                raise already_running(self._name, "Kubernetes")
        if uploaded:
            uploaded.upload()
        self._clear()
        try:
            for batch in objects[:-1], objects[-1:]:  # kubectl goes on after an object that is refused.
                self._kubectl(
                    "create", "--filename=-", stdin={"apiVersion": "v1", "kind": "List", "items": batch}
                )
        except PlatformError:
            with suppress(PlatformError):
                self._clear()
            raise
        say(f"Submitted the JobSet {self._name}: {package.describe()}.")

    def follow(self) -> int:
        if not self._jobset():
            raise never_submitted(self._name, "Kubernetes")
        logs = PodLogs(self._command, merger := LogMerger())

        def check() -> int | None:
            found, pods = self._jobset(), self._pods()
            for pod in pods:
                logs.follow(pod)
            status = _status(found) if found else EXIT_FAILED
            if status is None or any(map(is_alive, pods)):
                return None
            logs.await_last_lines()
            merger.note("state", f"Kubernetes: {_ending(found) if found else 'The JobSet was deleted.'}")
            return status

        try:
            return poll(check, every=_POLL_INTERVAL)
        finally:
            logs.close()

    def stop(self) -> bool:
        """Suspend the JobSet, which deletes each pod after its grace period."""
        if not (found := self._jobset()) or (_status(found) is not None and not self._living_pods()):
            return False
        patch = {"metadata": {"annotations": {_STOPPED: "true"}}, "spec": {"suspend": True}}
        self._kubectl("patch", _JOBSETS, self._name, "--type=merge", f"--patch={json.dumps(patch)}")
        within = self._submission.job.grace + WIND_DOWN
        return poll(
            lambda: not self._living_pods() or None,
            every=_POLL_INTERVAL,
            within=within,
            what="the pods to end",
        )

    def _pack(self, package: Package) -> tuple[bytes, UploadedCode | None]:
        """Return what the Secrets carry, and the code if it is too large for them."""
        if len(whole := package.runnable()) <= jobset.LARGEST_PACKAGE:
            return whole, None
        if not is_bucket(self._submission.job.dir or ""):
            raise ConfigError(
                f"The package is {units.size(len(whole))}, and its Secrets carry "
                f"{units.size(jobset.LARGEST_PACKAGE)} at most. Give a bucket as `dir`, which can carry the "
                "rest. Or list data under `exclude`, and put large files in the image or on a volume."
            )
        return package.split()

    def _clear(self) -> None:
        self._kubectl("delete", _JOBSETS, self._selector, "--ignore-not-found")
        self._kubectl("delete", "secrets", self._selector, "--ignore-not-found")

    def _jobset(self) -> Object | None:
        found: Object | None = json.loads(
            self._kubectl("get", _JOBSETS, self._name, "--ignore-not-found", "--output=json") or "null"
        )
        return found

    def _pods(self) -> list[Object]:
        return list(json.loads(self._kubectl("get", "pods", self._selector, "--output=json"))["items"])

    def _living_pods(self) -> list[Object]:
        return list(filter(is_alive, self._pods()))

    def _kubectl(self, *arguments: str, stdin: Any = None) -> str:
        try:
            return call(
                *self._command, *arguments, stdin=json.dumps(stdin) if stdin else "", remedy="Install it."
            )
        except PlatformError as error:
            if remedy := next((text for sign, text in _REMEDIES.items() if sign in str(error)), None):
                raise ConfigError(remedy) from None
            raise


def _status(found: Object) -> int | None:
    """Return a JobSet's exit status, or None if it has not ended."""
    conditions = {each["type"] for each in conditions_of(found, "True")}
    if conditions & {"Completed", "Failed"}:
        return EXIT_DONE if "Completed" in conditions else EXIT_FAILED
    # A queue such as Kueue suspends a JobSet too, until it is admitted.
    is_stopped = found["spec"].get("suspend") and _STOPPED in found["metadata"].get("annotations", {})
    return EXIT_PREEMPTED if is_stopped else None


def _ending(found: Object) -> str:
    said = [f"{each['type']}. {each.get('message', '')}".strip() for each in conditions_of(found, "True")]
    return " ".join(said) or "Suspended."
