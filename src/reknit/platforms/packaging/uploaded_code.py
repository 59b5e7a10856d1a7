"""Passes the code through the run's bucket, where a platform cannot deliver a package of its size."""

import hashlib
import sys
from pathlib import Path

import msgspec

from reknit.config.job import Job
from reknit.config.job_file import read_job_file
from reknit.config.storage_variables import adopt_storage_variables
from reknit.errors import ConfigError, ReknitError
from reknit.storage import open_store
from reknit.threads import map_all

_FOLDER = "package"
_PART = 8_000_000
_AT_ONCE = 4
_UPLOAD_TIMEOUT = 120.0


class _Receipt(msgspec.Struct):
    """It comes with the package, so whoever can write to the bucket cannot change what runs."""

    directory: str
    hashes: dict[str, str]


class UploadedCode:
    def __init__(self, job: Job, name: str, code: bytes) -> None:
        self._job, self._prefix = job, f"{_FOLDER}/{name}."
        self._parts = {
            f"{self._prefix}{n}": code[at : at + _PART] for n, at in enumerate(range(0, len(code), _PART))
        }
        self.location = f"{job.dir}/{_FOLDER}"

    @property
    def receipt(self) -> bytes:
        hashes = {key: hashlib.sha256(data).hexdigest() for key, data in self._parts.items()}
        return msgspec.json.encode(_Receipt(self._job.dir or "", hashes))

    def upload(self) -> None:
        """Replace the code of the last submission under this name."""
        adopt_storage_variables(self._job)
        store = open_store(self._job.dir or "", timeout=_UPLOAD_TIMEOUT)
        map_all(lambda key: store.put(key, self._parts[key]), self._parts, threads=_AT_ONCE)
        for key in store.list(_FOLDER).keys() - self._parts.keys():
            if key.startswith(self._prefix):
                store.delete(key)


def download(receipt_file: Path, job_file: Path) -> bytes:
    receipt = msgspec.json.decode(receipt_file.read_bytes(), type=_Receipt)
    adopt_storage_variables(Job(env=read_job_file(job_file)[0].get("env", {})))
    store = open_store(receipt.directory)

    def read(key: str) -> memoryview:
        if hashlib.sha256(data := store.read(key, 0, _PART)).hexdigest() != receipt.hashes[key]:
            raise ConfigError(f"{store.location}/{key} is not what was submitted. Submit the job again.")
        return data

    return b"".join(map_all(read, receipt.hashes, threads=_AT_ONCE))


if __name__ == "__main__":
    try:
        Path(sys.argv[3]).write_bytes(download(Path(sys.argv[1]), Path(sys.argv[2])))
    except ReknitError as error:
        sys.exit(str(error))
