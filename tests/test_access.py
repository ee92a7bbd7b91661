"""TLS and SASL against a real broker, and the API's token."""

import os
import subprocess
from types import SimpleNamespace

import aiohttp
import pytest
import trustme

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, free_port
from resledger.projections import POOLS
from resledger.schemas import LedgerError

from support import SCENARIOS, ask, run

PASSWORD = "correct-horse-battery"
TOKEN = "a-token-that-is-long-enough"
MODULES = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def secured(can_launch_kafka, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
    for name, host in ("server", "127.0.0.1"), ("client", "client.example"):
        issued = authority.issue_cert(host)
        issued.private_key_pem.write_to_path(folder / "key.pem")
        convert = ["openssl", "pkcs8", "-topk8", "-nocrypt", "-in", folder / "key.pem"]
        key = subprocess.run(convert, capture_output=True, check=True).stdout
        (folder / f"{name}.pem").write_bytes(key + issued.cert_chain_pems[0].bytes())
    (folder / "password").write_text(PASSWORD + "\n")
    servers = {name: f"127.0.0.1:{free_port()}" for name in ("SASL_SSL", "SSL")}
    scram = f"{MODULES}.scram.ScramLoginModule required;"
    settings = {
        "listeners": ",".join(f"{name}://{server}" for name, server in servers.items()),
        "listener.security.protocol.map": (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
        ),
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{MODULES}.plain.PlainLoginModule required user_ada="{PASSWORD}";'
        ),
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": "ca.pem",
    }
    users = [f"--add-scram=SCRAM-SHA-{n}=[name=ada,password={PASSWORD}]" for n in (256, 512)]
    with LocalKafka(folder, settings=settings, format_options=users):
        yield SimpleNamespace(folder=folder, **servers)


def credentials(monkeypatch, secured, **settings):
    for name, value in {"CA_FILE": secured.folder / "ca.pem", **settings}.items():
        monkeypatch.setenv(f"RESLEDGER_KAFKA_{name}", str(value))


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "certificate"])
def test_every_client_authenticates(secured, workers, monkeypatch, mechanism):
    if mechanism == "certificate":
        credentials(monkeypatch, secured, CERT_FILE=secured.folder / "client.pem")
    else:
        password = secured.folder / "password"
        credentials(
            monkeypatch, secured, MECHANISM=mechanism, USERNAME="ada", PASSWORD_FILE=password
        )
    log = f"kafka://{secured.SSL if mechanism == 'certificate' else secured.SASL_SSL}/{mechanism}"
    run("publish", "--from", SCENARIOS[0], "--to", log, "--partitions", 1)
    worker = workers.start(log, "--verbose")
    run("verify", "--from", log, "--service", worker.url)
    worker.stop()
    assert "were not published" not in worker.output
    assert PASSWORD not in worker.output
    run("reset", "--from", log)


@pytest.mark.parametrize("wrong", ["password", "authority", "no credentials"])
def test_wrong_credentials_are_one_line_without_the_secret(secured, monkeypatch, wrong):
    if wrong == "password":
        credentials(monkeypatch, secured, USERNAME="ada", PASSWORD="not-the-password")
    elif wrong == "authority":
        stranger = secured.folder / "stranger.pem"
        credentials(monkeypatch, secured, USERNAME="ada", PASSWORD=PASSWORD, CA_FILE=stranger)
    (line,) = run("pools", "--from", f"kafka://{secured.SASL_SSL}/x", status=1).stderr.splitlines()
    assert any(word in line for word in ("credentials", "SASL", "Authentication"))
    assert "not-the-password" not in line
    assert PASSWORD not in line


def test_a_password_in_an_address_is_refused_and_not_repeated():
    assert "hunter2" not in run("pools", "--from", "kafka://ada:hunter2@x:1/y", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        (["--host", "0.0.0.0"], "", "set RESLEDGER_TOKEN"),
        ([], "short", "at least 16 characters"),
        (["--no-auth"], TOKEN, "choose one"),
    ],
)
def test_binding_wider_needs_a_good_token(embedded_log, arguments, token, words):
    environment = {**os.environ, "RESLEDGER_TOKEN": token}
    done = run("worker", "--from", embedded_log, *arguments, status=2, env=environment)
    assert words in done.stderr


async def status_of(url, method="GET", **headers):
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, url, headers=headers) as response,
    ):
        return response.status


async def test_with_a_token_clients_and_other_workers_must_show_it(log, workers, monkeypatch):
    run("publish", "--from", SCENARIOS[0], "--to", log)
    monkeypatch.setenv("RESLEDGER_TOKEN", TOKEN)
    service = workers.service(log)
    for worker in service:
        assert ask("pools", worker.url) == ask("pools", log)
        assert TOKEN not in worker.output
    url = service[0].url
    for path in "/v1/tables", "/v1/tables/pools/g1", "/metrics":
        assert await status_of(url + path) == 401
    assert await status_of(url + "/internal/v1/select", "POST") == 401
    assert await status_of(url + "/healthz") == 200
    async with Client(url, token=TOKEN + "x") as client:
        with pytest.raises(LedgerError, match="missing or wrong"):
            await client.rows(POOLS)


@pytest.mark.parametrize(("arguments", "status"), [([], 403), (["--no-auth"], 200)])
async def test_without_a_token_only_loopback_names_are_answered(
    embedded_log, workers, arguments, status
):
    url = workers.start(embedded_log, *arguments).url + "/v1/tables"
    assert await status_of(url, Host="rebound.example:6066") == status
    for name in "localhost", "localhost:6066", "[::1]", "[::1]:6066":
        assert await status_of(url, Host=name) == 200
