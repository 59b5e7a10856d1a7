"""Builds the objects that make up a job on Kubernetes."""

import base64
import math
import re
from collections.abc import Iterator
from typing import Any

from reknit.cluster.nodes import TOKEN
from reknit.config.platform_specs import Kubernetes
from reknit.errors import EXIT_FAILED, EXIT_PREEMPTED, EXIT_USAGE
from reknit.platforms.base import Submission
from reknit.platforms.packaging import bootstrap

LABEL = "reknit/job"
CONTAINER = "reknit"
PARTS = "/reknit"
"""Where a pod finds the pieces of its package."""

LARGEST_PACKAGE = 7_000_000
"""The cluster keeps Secrets in its database, which is not made for more."""

_PART = 700_000  # A Secret holds 1 MiB.
_EXIT_MARGIN = 10  # The agent needs a few seconds to exit after the grace period.
_SPOT_LABELS = {
    "cloud.google.com/gke-spot": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DNS_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"

Object = dict[str, Any]


def objects(submission: Submission, package: bytes, secret: str) -> list[Object]:
    """Return the Secrets and the JobSet, which is last so that its pods find the others.

    The package is in Secrets too, since it has the job's `env`.
    """
    name, parts = submission.name, [package[start : start + _PART] for start in range(0, len(package), _PART)]
    code = [
        _object("v1", "Secret", name, f"-code-{n}", data={f"part-{n}": base64.b64encode(part).decode()})
        for n, part in enumerate(parts)
    ]
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [{"name": "host", "replicas": 1, "template": {"spec": _job(submission, code)}}],
    }
    return [
        _object("v1", "Secret", name, "-token", stringData={bootstrap.SECRET: secret}),
        *code,
        _object("jobset.x-k8s.io/v1alpha2", "JobSet", name, "", spec=spec),
    ]


def problems(spec: Kubernetes) -> Iterator[str]:
    """Yield each name that Kubernetes would refuse.

    The API server checks a JobSet's template only when the controller makes a Job of it, and the user would
    not see that error.
    """
    names = [
        ("namespace", [spec.namespace] if spec.namespace else [], _DNS_LABEL, 63),
        ("service_account", [spec.service_account] if spec.service_account else [], _DNS_NAME, 253),
        ("secrets", spec.secrets, _DNS_NAME, 253),
        ("volumes", spec.volumes, _DNS_NAME, 253),
        ("node_selector", spec.node_selector, f"({_DNS_NAME}/)?{_LABEL_VALUE}", 63),
        ("node_selector", spec.node_selector.values(), f"({_LABEL_VALUE})?", 63),
    ]
    for key, values, pattern, most in names:
        for value in values:
            if not re.fullmatch(pattern, value, re.ASCII):
                letters = "letters" if key == "node_selector" else "small letters"
                form = f"at most {most} {letters}, digits and inner hyphens"
                yield f"kubernetes.{key}: {value!a:.80} is not a name of {form}."


def _object(version: str, kind: str, job: str, suffix: str, **content: Any) -> Object:
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": job + suffix, "labels": {LABEL: job}},
        **content,
    }


def _job(submission: Submission, code: list[Object]) -> Object:
    """Return the Job's spec. A lost pod is replaced alone, under its old name."""
    job = submission.job
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_PREEMPTED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_FAILED, EXIT_USAGE]}},
    ]
    return {
        "completionMode": "Indexed",
        "completions": submission.host_count,
        "parallelism": submission.host_count,
        "backoffLimit": job.max_restarts,
        "podFailurePolicy": {"rules": rules},
        # Or a pod that is replaced as training ends would wait for the others, and the Job for that pod.
        "successPolicy": {
            "rules": [{"succeededCount": 1} if job.survives_a_host else {"succeededIndexes": "0"}]
        },
        **({"activeDeadlineSeconds": math.ceil(job.time_limit)} if job.time_limit else {}),
        "template": {"metadata": {"labels": {LABEL: submission.name}}, "spec": _pod(submission, code)},
    }


def _pod(submission: Submission, code: list[Object]) -> Object:
    spec: Kubernetes = submission.spec
    volumes: dict[str, Object] = {
        PARTS: {"projected": {"sources": [{"secret": {"name": each["metadata"]["name"]}} for each in code]}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},  # The default, 64 MB, is too little for loaders.
        **{path: {"persistentVolumeClaim": {"claimName": claim}} for claim, path in spec.volumes.items()},
    }
    mounts = [{"name": f"volume-{n}", "mountPath": path} for n, path in enumerate(volumes)]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(submission.job.grace) + _EXIT_MARGIN,
        "containers": [_container(submission) | {"volumeMounts": mounts}],
        "volumes": [{"name": f"volume-{n}", **source} for n, source in enumerate(volumes.values())],
        "serviceAccountName": spec.service_account,
        "nodeSelector": spec.node_selector,
    }
    if submission.job.spot:  # Each provider has a label of its own, and any one will do.
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
            for key, value in _SPOT_LABELS.items()
        ]
        pod["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }
        pod["tolerations"] = [{"key": key, "operator": "Exists"} for key in _SPOT_LABELS]
    return {key: value for key, value in pod.items() if value}


def _container(submission: Submission) -> Object:
    spec, gpus = submission.spec, submission.job.gpus_per_host
    # `exec` twice, here and in the package, leaves the agent as PID 1.
    script = f'cd "`mktemp -d`" && cat {PARTS}/part-* > {bootstrap.PACKAGE} && exec "$0" {bootstrap.PACKAGE}'
    token = {"secretKeyRef": {"name": f"{submission.name}-token", "key": bootstrap.SECRET}}
    return {
        "name": CONTAINER,
        "image": spec.image,
        "command": ["sh", "-c", script, spec.python],
        "env": [{"name": TOKEN, "valueFrom": token}],
        "envFrom": [{"secretRef": {"name": name}} for name in spec.secrets],
        "resources": {
            "requests": {key: value for key, value in (("cpu", spec.cpu), ("memory", spec.memory)) if value},
            "limits": {"nvidia.com/gpu": str(gpus)} if gpus else {},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
