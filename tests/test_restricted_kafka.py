"""A real broker with ACLs, bearer tokens and a policy on topic settings."""

import base64
import json
import os
import random
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import CreateAclsRequest

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, find_kafka, free_port
from resledger.projections import COUNTS
from resledger.schemas import avro
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka import settings
from resledger.streams.log.kafka.admin import admin_client, topic_settings
from resledger.streams.log.kafka.client import connections
from resledger.streams.log.open import open_log

from brokers import SMALL_BROKER, SMALL_JAVA
from support import ROOT, SCENARIOS, ask, eventually, output, run

OAUTH = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
RESOURCES = {"topic": 2, "group": 3, "transaction": 5}
OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Delete": 6, "DescribeConfigs": 10}
# As docs/kafka.md lists them. A name is a prefix, within the namespace.
PRODUCER = {("Write", "topic", "events"), ("Write", "topic", "topology")}
READER = {("Read", "topic", "")}
WORKER = {
    *((operation, "topic", "") for operation in ("Read", "Write", "Create", "DescribeConfigs")),
    ("Read", "group", ""),
    ("Write", "transaction", ""),
}


@pytest.fixture(scope="module")
def kafka(can_launch_kafka, tmp_path_factory):
    folder, jars = tmp_path_factory.mktemp("restricted"), f"{find_kafka()}/*"
    policy = ROOT / "tests" / "java" / "HostedPolicy.java"
    subprocess.run(["javac", "-proc:none", "-cp", jars, "-d", folder, policy], check=True)
    guarded = f"127.0.0.1:{free_port()}"
    properties = {
        **SMALL_BROKER,
        "listeners": f"SASL_PLAINTEXT://{guarded}",
        "listener.security.protocol.map": (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT"
        ),
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": (
            f'{OAUTH} required unsecuredLoginStringClaim_sub="broker";'
        ),
        "connections.max.reauth.ms": "3600000",  # So that a connection ends with its token.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "create.topic.policy.class.name": "HostedPolicy",
    }
    java = [*SMALL_JAVA, "-cp", f"{jars}:{folder}"]
    with LocalKafka(folder, settings=properties, java_options=java) as broker:
        yield SimpleNamespace(open=broker.server, guarded=guarded)


def token(user, seconds=3600):
    """An unsigned JSON web token, which Kafka's own validator for tests accepts."""
    claims = {"sub": user, "iat": int(time.time()) - 1, "exp": int(time.time()) + seconds}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


def environment(**variables):
    named = {f"RESLEDGER_KAFKA_{name}": str(value) for name, value in variables.items()}
    return {**os.environ, "RESLEDGER_KAFKA_TLS": "off", **named}


@pytest.fixture
def site(kafka):
    """A namespace, with its address for a super user and for everyone else."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    return SimpleNamespace(
        name=name, open=f"kafka://{kafka.open}/{name}", log=f"kafka://{kafka.guarded}/{name}"
    )


async def user_with(site, acls, name=None):
    """The environment of a new user who has only these."""
    name = name or uuid.uuid4().hex
    async with admin_client(parse_log(site.open)) as admin:
        for operation, kind, prefix in acls:
            resource = RESOURCES[kind], f"{site.name}.{prefix}", 4  # A prefix.
            allowed = f"User:{name}", "*", OPERATIONS[operation], 3
            reply = await connections(admin).send(1, CreateAclsRequest(*resource, *allowed))
            assert reply.creation_responses[0][0] == 0
    return environment(TOKEN=token(name))


def publish(log, **options):
    return run("publish", "--from", SCENARIOS[0], "--to", log, "--partitions", 1, **options)


async def test_each_role_works_with_only_its_own_acls(site, workers):
    producer, reader = await user_with(site, PRODUCER), await user_with(site, READER)
    keeper = await user_with(site, {*WORKER, ("Delete", "topic", "")})
    arguments = "--partitions", 1, "--checkpoint-every", 0.2
    worker = workers.start(site.log, *arguments, env=await user_with(site, WORKER))
    publish(site.log, env=producer)
    run("verify", "--from", site.log, "--service", worker.url, env=reader)
    await eventually(lambda: output(site.open, "pools"))
    worker.stop()
    assert await output(site.open, "checkpoints")
    of_the_log_alone = await user_with(site, {("Read", "topic", name) for name in settings.LOG})
    for user in reader, of_the_log_alone:
        assert (
            run("pools", "--from", site.log, env=user).stdout
            == run("pools", "--from", SCENARIOS[0]).stdout
        )
    denied = run("reset", "--from", site.log, env=await user_with(site, WORKER), status=1)
    assert f"needs Delete on the topic {site.name}." in denied.stderr
    run("reset", "--from", site.log, env=keeper)


async def test_archiving_needs_delete_and_reading_it_needs_nothing_more(site, tmp_path):
    publish(site.open)
    of_the_log = {("Read", "topic", name) for name in settings.LOG}
    acls = {*of_the_log, ("Write", "topic", "topology"), ("Delete", "topic", "events")}
    command = "archive", "--from", site.log, "--to", tmp_path, "--before", int(time.time())
    for operation, _, name in acls - of_the_log:
        user = await user_with(site, acls - {(operation, "topic", name)})
        said = run(*command, env=user, status=1).stderr
        assert f"needs {operation} on the topic" in said
    assert "Archived" in run(*command, env=await user_with(site, acls)).stdout
    read = run("pools", "--from", site.log, env=await user_with(site, of_the_log))
    assert read.stdout == run("pools", "--from", SCENARIOS[0]).stdout


async def test_a_command_names_the_acl_that_it_lacks(site):
    nobody, producer = await user_with(site, ()), await user_with(site, PRODUCER)
    events = f"{site.name}.events"
    assert f"needs Create on the topic {events}" in publish(site.log, env=producer, status=1).stderr
    publish(site.open)
    for user in nobody, await user_with(site, READER):
        (line,) = publish(site.log, env=user, status=1).stderr.splitlines()
        assert "needs Write on the topic" in line
        assert site.name in line
    for user in nobody, producer:
        (line,) = run("pools", "--from", site.log, env=user, status=1).stderr.splitlines()
        assert "needs Read on the topic" in line
        assert site.name in line


@pytest.mark.parametrize(
    ("lacking", "partly", "words"),
    [
        (("DescribeConfigs", "topic"), [], "DescribeConfigs on the topic"),
        (("Read", "topic"), ["events", "topology"], "Read on the topic"),
        (("Write", "topic"), ["checkpoints"], "Write on the topic"),
        (("Write", "topic"), ["pools", "drift"], "Write on the topic"),
        (("Read", "group"), [], "Read on the groups"),
        (("Write", "transaction"), [], "Write on the transactional ids"),
    ],
)
async def test_a_worker_names_the_acl_that_it_lacks(site, lacking, partly, words):
    publish(site.open)
    user = await user_with(site, WORKER - {(*lacking, "")} | {(*lacking, one) for one in partly})
    arguments = "--from", site.log, "--port", 0, "--checkpoint-every", 0.2
    last = run("worker", *arguments, env=user, status=1).stderr.splitlines()[-1]
    assert f"needs {words} {site.name}." in last


async def test_a_worker_that_is_slow_to_stop_gives_no_traceback_for_a_missing_acl(site):
    program = """
import time
from mode.threads import ServiceThread
from resledger.cli.main import main

async def late(self, stop=ServiceThread.stop):
    time.sleep(2)  # The consumer's thread has crashed, and ends meanwhile.
    await stop(self)

ServiceThread.stop = late
main()
"""
    publish(site.open)
    partly = {("Read", "topic", one) for one in ("events", "topology")}
    user = await user_with(site, WORKER - {("Read", "topic", "")} | partly)
    command = sys.executable, "-c", program, "worker", "--from", site.log, "--port", "0"
    said = subprocess.run(command, env=user, capture_output=True, text=True, timeout=90).stderr
    assert "Traceback" not in said
    assert "needs Read on the topic" in said.splitlines()[-1]


async def test_a_worker_takes_a_renewed_token_from_its_file(site, workers, tmp_path):
    await user_with(site, WORKER, "ada")
    (file := tmp_path / "token").write_text(token("ada", seconds := 20))
    expiry, options = time.time() + seconds, {"OAUTH_EXTENSIONS": "logicalCluster=lkc-1"}
    worker = workers.start(site.log, "--partitions", 1, env=environment(TOKEN_FILE=file, **options))
    file.write_text(renewed := token("ada"))
    time.sleep(max(0, expiry + 1 - time.time()))
    publish(site.open)
    run("verify", "--from", site.open, "--service", worker.url)
    worker.stop()
    assert renewed not in worker.output


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({"TOKEN": token("ada", -60)}, 1, "credentials"),
        ({"USERNAME": "ada", "PASSWORD": "secret"}, 1, "does not offer the SASL mechanism"),
        ({"MECHANISM": "OAUTHBEARER"}, 2, "needs RESLEDGER_KAFKA_TOKEN"),
        ({"TOKEN": "x", "OAUTH_EXTENSIONS": "x"}, 2, "must be NAME=VALUE"),
    ],
)
def test_wrong_credentials_are_one_line(site, variables, status, words):
    done = run("pools", "--from", site.log, env=environment(**variables), status=status)
    (line,) = done.stderr.splitlines()
    assert words in line


async def test_only_the_tuning_that_a_policy_names_is_left_out(kafka, workers):
    log = f"kafka://{kafka.open}/hosted"
    assert "max.message.bytes of hosted.rejected" in publish(log).stderr
    async with admin_client(parse_log(log)) as admin:
        (found,) = (await topic_settings(admin, ["hosted.checkpoints"])).values()
        low = {"cleanup.policy": "compact", "max.message.bytes": "100000"}
        await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, "hosted.rejected", low)]
        )
    assert (found["cleanup.policy"], found["segment.ms"]) == ("compact", "600000")
    stray = b"?" + random.Random(1).randbytes(200_000)  # It fits the log, and not `rejected`.
    async with open_log(parse_log(log), write=True) as opened:
        position = await opened.append([(0, b"n1", stray)])
    async with Client(workers.start(log).url) as client:
        assert sum(row.count for row in await client.rows(COUNTS, min_position=position)) > 0
    (rejected,) = (avro.unpack(value)[1] for value in (await output(log, "rejected")).values())
    assert 0 < len(rejected["value"]) < len(stray)
    assert stray.startswith(rejected["value"])


def test_a_policy_that_gives_no_reason_gets_no_tuning(kafka):
    publish(log := f"kafka://{kafka.open}/terse")
    assert ask("pools", log) == ask("pools", SCENARIOS[0])


def test_safety_is_not_given_up_to_a_policy(kafka):
    log = f"kafka://{kafka.open}/forgetful"
    assert "cannot create forgetful.events: retention.ms may" in publish(log, status=1).stderr
    assert "has no log" in run("pools", "--from", log, status=2).stderr


def test_settings_that_redpanda_lacks_are_not_required():
    shown = {
        "cleanup.policy": "delete",
        "compression.type": "producer",
        "message.timestamp.type": "LogAppendTime",
        "retention.bytes": "-1",
        "retention.ms": "-1",
    }
    assert settings.faults("events", shown, replicas=3) == []
    del shown["retention.ms"]
    (fault,) = settings.faults("events", shown, replicas=3)
    assert "does not show retention.ms" in fault
