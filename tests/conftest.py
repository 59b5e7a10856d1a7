import importlib
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import settings

from support import servers
from support.cloud_storage import TOKEN, cloud_storage
from support.hosts import Hosts
from support.network import Network, why_impossible
from support.processes import ROOT, Launcher
from support.proxy import Proxy

PREVIOUS_RELEASE = "91538c6"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# From Python 3.14 a loader's workers would import the test's module, which has no importable name.
multiprocessing.set_start_method("fork", force=True)

# No client may find real credentials, a real endpoint or a metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
for name in "TF_CONFIG", "WORLD_SIZE", "RANK":
    os.environ.pop(name, None)
os.environ |= servers.AWS_ENVIRONMENT | {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), f"{ROOT}/tests/support/startup"])
    ),
}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    if not servers.has_azurite():
        assert not os.environ.get("CI"), "CI must install Azurite"
        pytest.skip("azurite-blob is not on the PATH")
    with servers.azurite() as server:
        yield server


@pytest.fixture(scope="session")
def google_server(s3_server):
    with cloud_storage(s3_server) as server:
        yield server


@pytest.fixture
def google_bucket(google_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{google_server.port}")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", TOKEN)
    name = f"test-{secrets.token_hex(6)}"
    google_server.create(name)
    return f"gs://{name}/run"


@pytest.fixture
def bucket(s3_server, monkeypatch, request):
    """The URL of a run in a new S3 bucket, or with BUCKETS=gs in the stand-in for Google's."""
    if os.environ.get("BUCKETS") == "gs":
        return request.getfixturevalue("google_bucket")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3_server.port}")
    name = f"test-{secrets.token_hex(6)}"
    s3_server.create(name)
    return f"s3://{name}/run"


@pytest.fixture
def container(azure_server, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_server.connection_string)
    name = f"test-{secrets.token_hex(6)}"
    azure_server.create(name)
    return f"az://{name}/run"


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Stands between the test and `bucket`."""
    variable = "GOOGLE_BASE_URL" if bucket.startswith("gs:") else "AWS_ENDPOINT_URL"
    with Proxy(int(os.environ[variable].rpartition(":")[2])) as running:
        monkeypatch.setenv(variable, f"http://127.0.0.1:{running.port}")
        yield running


@pytest.fixture(scope="session")
def previous_examples(tmp_path_factory):
    """The examples of the previous release, which must keep working."""
    archive = subprocess.run(
        f"git archive {PREVIOUS_RELEASE} examples", shell=True, cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout lacks the previous release")
    folder = tmp_path_factory.mktemp("previous")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "examples"


@pytest.fixture(params=["current", pytest.param("previous", marks=pytest.mark.slow)])
def examples(request):
    return ROOT / "examples" if request.param == "current" else request.getfixturevalue("previous_examples")


@pytest.fixture(autouse=True)
def no_earlier_run():
    """A test's run is not followed by the next test's, whose servers may be others."""
    if later_runs := sys.modules.get("reknit.worker.later_runs"):
        later_runs._left_early.clear()


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()


@pytest.fixture
def hosts(launch, tmp_path):
    return Hosts(launch, tmp_path)


@pytest.fixture
def network(launch, tmp_path):
    if reason := why_impossible():
        assert not os.environ.get("CI"), reason
        pytest.skip(reason)
    with closing(Network(launch, tmp_path)) as network:
        yield network


@pytest.fixture
def quick_loader_exit():
    """A loader that the garbage collector frees waits five seconds for each worker, and then ends it.

    The shorter wait stays, since that may happen in any later test.
    """
    importlib.import_module("torch.utils.data._utils").MP_STATUS_CHECK_INTERVAL = 0.05
