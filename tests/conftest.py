import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from resledger.infra.kafka import LocalKafka, MissingTool, find_kafka

from support import Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The files that take longest go first, or the last of them would run on alone.
LONGEST = [
    "slurm_bills",
    "chaos",
    "workers",
    "slurm_live",
    "packaging",
    "failures",
    "page_outages",
    "page",
    "audit",
    "verdicts",
]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Workers on Kafka keep their history here, and not in the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def docker_answers():
    from docker.errors import DockerException
    from testcontainers.core.docker_client import DockerClient

    try:
        return DockerClient().client.ping()
    except (DockerException, OSError):
        return False


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    """HOST:PORT of a real Apache Kafka."""
    if server := os.environ.get("RESLEDGER_TEST_KAFKA"):
        yield server
    elif docker_answers():
        from testcontainers.community.kafka import KafkaContainer

        container = KafkaContainer().with_kraft()
        for setting in "REPLICATION_FACTOR", "MIN_ISR":  # One broker must do for transactions.
            container.with_env(f"KAFKA_TRANSACTION_STATE_LOG_{setting}", "1")
        with container:
            yield container.get_bootstrap_server()
    else:
        request.getfixturevalue("can_launch_kafka")
        with LocalKafka(tmp_path_factory.mktemp("kafka")) as kafka:
            yield kafka.server


@pytest.fixture(scope="session")
def can_launch_kafka():
    try:
        find_kafka()
    except MissingTool as error:
        if os.environ.get("RESLEDGER_REQUIRE_KAFKA") == "1":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so a module that uses this has no async test."""
    import page_browsing

    with page_browsing.chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab in a new profile."""
    import page_browsing

    with page_browsing.profile(browser) as context:
        yield context.new_page()


@pytest.fixture
def kafka_log(broker):
    return f"kafka://{broker}/test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def embedded_log(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture(params=["embedded_log", "kafka_log"])
def log(request):
    """Each kind of log in turn: whatever takes this is part of the contract suite."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def workers(tmp_path):
    with Workers(tmp_path) as started:
        yield started
