"""The API over TLS, and the refusal to send its token over a network without."""

import json
import os
import re
import subprocess
import sys
from contextlib import aclosing

import pytest
import trustme

from resledger.api import Client
from resledger.infra.kafka import free_port
from resledger.projections import POOLS
from resledger.schemas import BadInput, Unavailable

from support import ROOT, SCENARIOS, ask, eventually, run

TOKEN = "a-token-that-is-long-enough"
# It reaches a server on loopback, and is not a loopback name.
WIDER = "0.0.0.0"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    misnamed = authority.issue_cert("other.example").private_key_and_cert_chain_pem
    misnamed.write_to_path(tmp_path / "misnamed.pem")
    monkeypatch.setenv("RESLEDGER_TOKEN", TOKEN)
    return lambda **names: {
        f"RESLEDGER_TLS_{kind.upper()}_FILE": str(tmp_path / f"{name}.pem")
        for kind, name in names.items()
    }


def secure(worker):
    return worker.url.replace("http:", "https:")


async def test_workers_commands_and_the_client_all_speak_it(log, workers, files, monkeypatch):
    run("simulate", "--to", log, "--workers", 20)
    for name, path in files(cert="cert", key="key", ca="ca").items():
        monkeypatch.setenv(name, path)
    service, pools = workers.service(log), ask("pools", log)
    for worker in service:
        assert secure(worker) in worker.output
        assert ask("pools", secure(worker)) == pools
    run("verify", "--from", log, "--service", secure(service[0]))
    authority = os.environ["RESLEDGER_TLS_CA_FILE"]
    monkeypatch.delenv("RESLEDGER_TLS_CA_FILE")
    async with (
        Client(secure(service[0]), ca_file=authority) as client,
        aclosing(client.follow(POOLS)) as updates,
    ):
        assert len((await anext(updates)).rows) == len(pools)
    assert "use https://" in run("pools", "--from", service[0].url, status=1).stderr
    for worker in service:
        worker.stop()


@pytest.mark.parametrize(
    ("served", "trusted", "words"),
    [
        ({"cert": "cert", "key": "key"}, {}, "local issuer"),
        ({"cert": "cert", "key": "key"}, {"ca": "stranger"}, "local issuer"),
        ({"cert": "misnamed"}, {"ca": "ca"}, "not valid for '127.0.0.1'"),
        ({}, {"ca": "ca"}, "use http://"),
    ],
)
def test_a_failed_handshake_is_one_line(embedded_log, workers, files, served, trusted, words):
    worker = workers.start(embedded_log, env=os.environ | files(**served))
    done = run("pools", "--from", secure(worker), status=1, env=os.environ | files(**trusted))
    (line,) = done.stderr.splitlines()
    assert words in line
    worker.stop()


@pytest.mark.parametrize("flaw", ["misnamed", "plain"])
async def test_a_worker_sends_the_token_to_no_peer_that_it_cannot_trust(
    kafka_log, workers, files, flaw
):
    good = workers.start(kafka_log, env=os.environ | files(cert="cert", key="key", ca="ca"))
    if flaw == "plain":
        port = free_port()
        workers.start(kafka_log, "--no-tls", "--advertise", f"http://{WIDER}:{port}", port=port)
    else:
        workers.start(kafka_log, env=os.environ | files(cert="misnamed", ca="ca"))
    words = {"plain": "has no TLS", "misnamed": "not valid for '127.0.0.1'"}[flaw]
    async with Client(secure(good), patience=0, ca_file=files(ca="ca").popitem()[1]) as client:

        async def refused():
            try:
                await client.rows(POOLS)
            except Unavailable as error:
                return words in str(error)

        await eventually(refused)


@pytest.mark.parametrize(
    ("arguments", "names", "words"),
    [
        (["--host", WIDER], {}, "in the clear"),
        (["--advertise", f"http://{WIDER}:1"], {}, "in the clear"),
        (["--advertise", "127.0.0.1:1"], {}, "needs a URL"),
        (["--advertise", "http://127.0.0.1:1"], {"cert": "cert", "key": "key"}, "needs https://"),
        (["--no-tls"], {"cert": "cert", "key": "key"}, "choose one"),
        ([], {"key": "key"}, "needs RESLEDGER_TLS_CERT_FILE"),
        ([], {"cert": "cert"}, "its own unencrypted key"),
        ([], {"cert": "cert", "key": "misnamed"}, "its own unencrypted key"),
        ([], {"cert": "absent"}, "No such file"),
        ([], {"ca": "key"}, "no PEM certificate"),
    ],
)
def test_unsafe_or_broken_settings_stop_a_worker_at_once(
    embedded_log, files, arguments, names, words
):
    done = run(
        "worker", "--from", embedded_log, *arguments, status=2, env=os.environ | files(**names)
    )
    (line,) = done.stderr.splitlines()
    assert words in line


async def test_a_client_sends_the_token_in_the_clear_only_if_told_to(
    embedded_log, workers, monkeypatch
):
    run("publish", "--from", SCENARIOS[0], "--to", embedded_log)
    url = workers.start(embedded_log).url.replace("127.0.0.1", WIDER)
    assert "in the clear" in run("pools", "--from", url, status=2).stderr
    with pytest.raises(BadInput, match="in the clear"):
        Client(url)
    async with Client(url, no_tls=True) as client:
        assert await client.rows(POOLS)
    monkeypatch.setenv("RESLEDGER_NO_TLS", "1")
    assert ask("pools", url) == ask("pools", embedded_log)


@pytest.mark.parametrize("names", [{}, {"cert": "misnamed"}], ids=["plain", "tls"])
def test_the_images_health_check(embedded_log, workers, files, names):
    environment = os.environ | files(**names)
    worker = workers.start(embedded_log, env=environment)
    line = re.search(r"HEALTHCHECK CMD (.*)", (ROOT / "infra/deploy/Dockerfile").read_text())[1]
    command = [sys.executable, *json.loads(line.replace("6066", str(worker.port)))[1:]]
    assert subprocess.run(command, env=environment).returncode == 0
    worker.stop()
    assert subprocess.run(command, env=environment, capture_output=True).returncode == 1
