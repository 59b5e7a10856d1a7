"""Gives a job's settings for the clouds' storage to a process that is not one of its workers."""

import os

from reknit.config.job import Job

_FOR_STORAGE = ("AWS_", "AZURE_", "GOOGLE_")


def adopt_storage_variables(job: Job) -> None:
    """Copy the job's storage variables into this process, so that it reaches what the workers do."""
    os.environ.update({name: text for name, text in job.env.items() if name.startswith(_FOR_STORAGE)})
