import base64
import json
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from reknit import StorageError
from reknit.storage import Refused, open_store
from reknit.storage.bucket import BucketStore

from support.clouds import serving
from support.processes import SCRIPTS
from support.servers import PASSWORD, USER


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "training")
    return lambda text: (tmp_path / "config").write_text(f"[profile training]\n{text}\n")


def test_a_profile_gives_the_keys_and_the_endpoint(bucket, s3_server, profile, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    profile(
        f"aws_access_key_id={USER}\naws_secret_access_key={PASSWORD}\nendpoint_url=http://127.0.0.1:{s3_server.port}"
    )
    store = open_store(bucket, timeout=30)
    store.put("a/b", b"x")
    assert store.list("a") == {"a/b": 1}


def test_expiring_credentials_are_refreshed(bucket, proxy, profile, tmp_path):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": PASSWORD, "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))

    profile(f"credential_process=cat {tmp_path / 'keys'}")
    issue(USER)
    store = open_store(bucket, timeout=30)
    store.put("a/b", b"x")
    issue("next-key")
    with suppress(StorageError):  # The server does not know it.
        store.list("a")
    assert f"Credential={USER}/" in proxy.seen[0][0].headers["authorization"]
    assert "Credential=next-key/" in proxy.seen[-1][0].headers["authorization"]


def test_an_unknown_profile_is_named(bucket, profile):
    with pytest.raises(StorageError, match="training"):
        open_store(bucket).list("a")


def test_a_wrong_key_fails_at_once(bucket, s3_server, monkeypatch):
    if not s3_server.is_minio:
        pytest.skip("moto takes any key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match=r"signature.*Check the URL, the credentials"):
        open_store(bucket).list("a")


@pytest.mark.parametrize("fixture", ["bucket", "container", "google_bucket"])
def test_a_missing_bucket_fails_at_once(fixture, request):
    store = open_store(request.getfixturevalue(fixture).replace("test-", "absent-"))
    for attempt in lambda: store.list("a"), lambda: store.read("a/b", 0, 1), lambda: store.put("a/b", b"x"):
        with pytest.raises(StorageError, match="Create the bucket"):
            attempt()


class RoleService:
    """Gives a role's keys as EC2, a container's agent or STS does, once it has given its `faults`."""

    def __init__(self, faults):
        self.faults = faults

    def __call__(self, request, _):
        if self.faults:
            status, code = self.faults.pop()
            return (
                status,
                f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>",
            )
        keys = {"AccessKeyId": USER, "SecretAccessKey": PASSWORD, "Expiration": "2100-01-01T00:00:00Z"}
        if request.command == "POST":
            fields = "".join(
                f"<{name}>{value}</{name}>" for name, value in (keys | {"SessionToken": ""}).items()
            )
            result = "AssumeRoleWithWebIdentityResult"
            return 200, f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>"
        return 200, "text" if request.path.endswith(("/token", "credentials/")) else keys | {"Token": ""}


@pytest.fixture
def role(bucket, monkeypatch, tmp_path):
    def configure(kind, address):
        (tmp_path / "token").write_text("a token")
        url = f"http://{address}/"
        variables = {
            "ec2": {"EC2_METADATA_SERVICE_ENDPOINT": url, "EC2_METADATA_DISABLED": "false"},
            "container": {"CONTAINER_CREDENTIALS_FULL_URI": url},
            "sts": {
                "ENDPOINT_URL_STS": url,
                "ROLE_ARN": "arn:aws:iam::123456789012:role/a",
                "MAX_ATTEMPTS": "1",
            }
            | {"WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token")},
        }
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.RETRY_ATTEMPTS", 1)
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        for name, value in variables[kind].items():
            monkeypatch.setenv(f"AWS_{name}", value)

    return configure


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("ec2", (429, "")),
        ("container", (500, "")),
        ("sts", (400, "Throttling")),
        ("sts", (503, "Unavailable")),
    ],
)
def test_a_passing_fault_in_getting_credentials_is_waited_out(bucket, role, kind, fault):
    with serving(service := RoleService([fault] * 3)) as address:
        role(kind, address)
        assert open_store(bucket, timeout=60).list("a") == {}
    assert not service.faults


def test_a_role_that_is_denied_fails_at_once(bucket, role):
    with serving(RoleService([(403, "AccessDenied")])) as address:
        role("sts", address)
        with pytest.raises(Refused, match=r"Cannot get AWS credentials.*AccessDenied"):
            open_store(bucket).list("a")


def test_a_worker_waits_out_a_refusal_once_the_agent_has_proved_the_bucket(launch, bucket, proxy):
    denials = iter(["denied"] * 3)
    proxy.fault = lambda request: next(denials, None) if "manifests" in request.path else None
    assert "Restarting" not in launch.run("--dir", bucket, SCRIPTS / "counter.py").finish()
    assert next(denials, None) is None


class Recorder:
    """Stands in for any bucket, and gives `answers` before it gives success."""

    def __init__(self, *answers):
        self.answers, self.seen = list(answers), []

    def __call__(self, request, _):
        self.seen.append((request.command, request.headers))
        if self.answers:
            return self.answers.pop(0)
        return (
            (200, "<ListBucketResult/>") if "list-type" in request.path else (404, "<Code>NoSuchKey</Code>")
        )


def test_requester_pays_and_encryption_are_asked_for_in_every_request(monkeypatch):
    def requests(**variables):
        with serving(service := Recorder()) as address, monkeypatch.context() as patch:
            for name, value in (variables | {"AWS_ENDPOINT_URL": f"http://{address}"}).items():
                patch.setenv(name, value)
            store = BucketStore("s3://bucket/run")
            for request, *rest in (
                (store.put, b"x"), (store.create, b"x"), (store.read, 0, 1), (store.list,), (store.delete,)
            ):  # fmt: skip
                with suppress(StorageError):
                    request("a/b", *rest)
        assert len(service.seen) == 5
        return [headers for _, headers in service.seen]

    name = "x-amz-server-side-encryption"
    sent = requests(
        AWS_REQUEST_PAYER="requester", AWS_SERVER_SIDE_ENCRYPTION="aws:kms", AWS_SSE_KMS_KEY_ID="k"
    )
    assert all(each["x-amz-request-payer"] == "requester" for each in sent)
    assert [(each[name], each[f"{name}-aws-kms-key-id"]) for each in sent[:3]] == [
        *[("aws:kms", "k")] * 2,
        (None, None),  # S3 refuses them in a read.
    ]
    key = base64.b64encode(bytes(32)).decode()
    sent = requests(AWS_SERVER_SIDE_ENCRYPTION="sse-c", AWS_SSE_CUSTOMER_KEY_BASE64=key)
    assert [each[f"{name}-customer-key"] for each in sent[:3]] == [key] * 3


def test_an_encrypted_bucket_that_kms_throttles_is_waited_for(monkeypatch):
    with serving(Recorder((400, "<Code>KMS.ThrottlingException</Code>"))) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        assert open_store("s3://bucket/run").list("a") == {}


def test_google_takes_a_federated_identity_and_a_project_that_pays(monkeypatch, tmp_path):
    token = {"access_token": "exchanged", "expires_in": 3600}
    service = Recorder((503, "busy"), (200, token))
    with serving(service) as address:
        (tmp_path / "subject").write_text("from the pod")
        account = {
            "type": "external_account",
            "audience": "//iam.invalid/pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://{address}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://{address}")
        monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
        monkeypatch.setenv("SERVICE_ACCOUNT", "trainer@project.invalid")
        assert open_store("gs://bucket/run", timeout=30).list("a") == {}
        headers = service.seen[-1][1]
        assert (headers["authorization"], headers["x-goog-user-project"]) == ("Bearer exchanged", "payer")
        assert os.popen("echo $SERVICE_ACCOUNT").read() == "trainer@project.invalid\n"

        service.answers = [(400, {"error": "invalid_grant"})]
        with pytest.raises(Refused, match=r"Cannot get Google credentials.*invalid_grant"):
            open_store("gs://bucket/run").list("a")


def test_googles_limit_on_writes_to_one_name_is_waited_out(google_bucket, google_server):
    store, before = open_store(google_bucket), google_server.throttled
    while google_server.throttled == before:
        store.put("jobs/lease", last := os.urandom(8))
    assert store.read("jobs/lease", 0, 9) == last


def test_a_wrong_google_token_fails_at_once(google_bucket, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "wrong")
    with pytest.raises(Refused, match="AuthenticationRequired"):
        open_store(google_bucket).list("a")
