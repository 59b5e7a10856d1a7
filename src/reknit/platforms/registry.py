"""The platforms by name."""

from collections.abc import Callable

from reknit.platforms.kubernetes import OnKubernetes
from reknit.platforms.sagemaker import OnSageMaker
from reknit.platforms.slurm import OnSlurm
from reknit.platforms.ssh import OverSsh
from reknit.platforms.submission import Platform, Submission
from reknit.platforms.vertex import OnVertex

PLATFORMS: dict[str, Callable[[Submission], Platform]] = {
    "ssh": OverSsh,
    "slurm": OnSlurm,
    "kubernetes": OnKubernetes,
    "sagemaker": OnSageMaker,
    "vertex": OnVertex,
}
