"""What the Kubernetes bridge makes of lag, gaps and odd objects, on a clock that the test moves."""

import pickle
from decimal import Decimal
from random import Random

import msgspec
import pytest

from resledger.projections import JOBS, POOLS, Ledger
from resledger.projections.tables.catalog import COUNTS, WITHHELD
from resledger.projections.testing import assert_no_drift, audit_events
from resledger.schemas.events import JobFinished, JobStarted, PoolReported, Resync
from resledger.schemas.times import SECOND, micros, rfc3339
from resledger.streams.bridges.kubernetes.cluster import Cluster
from resledger.streams.bridges.kubernetes.counter import Policy
from resledger.streams.bridges.kubernetes.objects import Node, PodObject, Quota
from resledger.streams.bridges.kubernetes.pods import read_pod
from resledger.streams.bridges.told import Told

from control_plane import container, node, pod, quota

START = micros("2026-09-15T09:00:00Z")
N1 = msgspec.convert(node("n1"), Node)


def at(seconds):
    return START + round(seconds * SECOND)


def a_pod(name, *containers, cpu=1, born=0, status=(), metadata=(), version=(1, 34), **spec):
    thing = pod(name, "lab", *containers or [container(cpu=str(cpu))], nodeName="n1", **spec)
    thing["metadata"] |= {"uid": name, "creationTimestamp": rfc3339(at(born)), **dict(metadata)}
    return read_pod(msgspec.convert(thing | {"status": dict(status)}, PodObject), version)


def ended(seconds):
    state = {"terminated": {"finishedAt": rfc3339(at(seconds))}}
    return {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": state}]}


def a_quota(used, key="cpu"):
    status = {"used": {key: str(used)}}
    return msgspec.convert(quota("q", "lab", {key: "1E"}) | {"status": status}, Quota)


class Story:
    """A namespace with one quota. `pods` and `used` are the truth, which a direct read sees."""

    def __init__(self, used=0, *pods):
        self.cluster, self.at = Cluster(Told(), Policy(report_every=30, lag=90)), START
        self.used, self.pods = used, {one.uid: one for one in pods}
        self.events = self.cluster.relist(self.at, [N1], [a_quota(used)], pods)
        self.wait(10)

    def tick(self):
        self.at += 1
        return self.at

    def charge(self, by):
        self.used += by
        self.events += self.cluster.set_quota(self.tick(), a_quota(self.used))

    def set(self, one, watched=True):
        self.pods[one.uid] = one
        self.events += self.cluster.set_pod(self.tick(), one) if watched else []

    def create(self, name, cpu=1, watched=True):
        self.charge(cpu)
        self.set(a_pod(name, cpu=cpu), watched)

    def delete(self, name):
        self.events += self.cluster.remove_pod(self.tick(), self.pods.pop(name))

    def wait(self, seconds):
        for _ in range(seconds):
            self.at += SECOND
            self.events += self.cluster.look(self.at)
            for counter in self.cluster.counters():
                if counter.wants_read(self.at):
                    self.events += counter.confirm(
                        self.tick(), a_quota(self.used), self.pods.values()
                    )

    def peaks(self):
        return [one.peak for one in audit_events(self.events).episodes]

    def assert_nothing_differed(self):
        assert not assert_no_drift(self.events).unconfirmed


@pytest.mark.parametrize("seed", range(6))
def test_a_controller_that_lags_and_an_admission_that_runs_ahead_are_never_accused(seed):
    story, random, due = Story(), Random(seed), {}
    lag, busy = (2, 30, 85)[seed % 3], (0.05, 0.9)[seed % 2]
    for second in range(600):
        if second < 500 and random.random() < busy:
            story.charge(1)
            due.setdefault(second + random.randrange(4), []).append(f"p{second}")
        if second < 500 and story.pods and random.random() < busy:
            story.delete(random.choice(list(story.pods)))
            due.setdefault(second + random.randrange(lag), []).append(None)
        for name in due.pop(second, []):
            story.set(a_pod(name)) if name else story.charge(-1)
        story.wait(1)
    story.assert_nothing_differed()


def test_a_leak_is_found_within_a_minute_although_larger_pods_have_just_gone():
    story = Story(8, a_pod("big", cpu=8))
    story.delete("big")
    story.charge(-8)
    story.wait(7)
    story.charge(1)
    story.wait(45)
    assert story.peaks() == [1]


def test_a_leak_is_found_while_pods_of_its_size_keep_coming():
    story = Story()
    story.charge(1)
    for number in range(10):
        story.create(f"p{number}")
        story.wait(12)
    assert story.peaks() == [1]


def test_a_leak_from_before_the_bridge_started_is_found_after_the_lag():
    story = Story(3)
    story.wait(75)
    assert not any(isinstance(one, PoolReported) for one in story.events)
    assert "caught up" in Ledger().fold(story.events).rows(WITHHELD)[0].reason
    story.wait(45)
    assert story.peaks() == [3]


def test_a_pod_that_the_quota_lost_is_found():
    story = Story()
    story.create("p", 2)
    story.charge(-2)
    story.wait(130)
    assert story.peaks() == [-2]


def test_a_controller_that_has_stopped_is_found_while_pods_come_and_go():
    story = Story()
    for number in range(60):
        story.create(f"p{number}")
        story.wait(3)
        story.delete(f"p{number}")
    [peak] = story.peaks()
    assert 30 < peak <= 60


def test_a_watch_that_falls_behind_accuses_nobody():
    story = Story()
    story.create("unseen", watched=False)
    story.wait(300)
    story.assert_nothing_differed()
    assert "direct read" in Ledger().fold(story.events).rows(WITHHELD)[0].reason


def test_a_pod_that_outstays_its_grace_may_count_until_the_controller_next_passes():
    story = Story(2, a_pod("stuck", cpu=2))
    leaving = {"deletionTimestamp": rfc3339(at(40)), "deletionGracePeriodSeconds": 30}
    story.set(a_pod("stuck", cpu=2, metadata=leaving))
    for seconds, on_quota in (59, {"cpu": 2}), (2, {}):
        story.wait(seconds)
        on_node, counter = Ledger().fold(story.events).rows(POOLS)
        assert (on_node.reserved["cpu"], counter.reserved) == (2, on_quota)
    story.wait(600)
    story.charge(-2)
    story.wait(10)
    story.assert_nothing_differed()
    story.charge(2)
    story.wait(45)
    assert story.peaks() == [2]


def test_a_quota_with_no_figure_to_compare_does_not_keep_every_pod_that_it_had():
    story, sizes = Story(), []
    story.cluster.policy.claimed = {"cpu"}
    for number in range(400):
        story.set(a_pod(f"p{number}"))
        story.delete(f"p{number}")
        story.wait(1)
        if number in (100, 399):
            sizes.append(len(pickle.dumps(story.cluster)))
    assert sizes[1] < 1.1 * sizes[0]


def test_a_gap_is_dated_by_the_pods_and_never_billed_on_a_guess():
    before = [a_pod(name, born=-50) for name in ("stays", "vanishes", "ends")]
    billed = a_pod("billed", born=-40, status=ended(-30))
    cluster = Cluster(Told(), Policy(30, 90))
    events = cluster.relist(at(0), [N1], [], [*before, billed])
    events += cluster.lose_contact(at(100)) + cluster.lose_contact(at(150))
    assert Ledger().fold(events).rows(POOLS)[0].frozen
    after = [
        *(before[0], billed, a_pod("ends", status=ended(200))),
        *(a_pod("brief", born=300, status=ended(400)), a_pod("new", born=500)),
    ]
    events += cluster.relist(at(1000), [N1], [], after)
    runs = [
        (one.job, (one.at - START) // SECOND)
        for one in events
        if isinstance(one, JobStarted | JobFinished)
    ]
    assert runs == [
        *(("stays", -50), ("vanishes", -50), ("ends", -50), ("billed", -40), ("billed", -30)),
        *(("vanishes", 100), ("ends", 200), ("brief", 300), ("brief", 400), ("new", 500)),
    ]
    assert isinstance(events[-1], Resync)
    ledger = Ledger().fold(events + cluster.repeat(at(2000)))
    assert [(row.status, row.in_use["cpu"]) for row in ledger.rows(POOLS)] == [("OK", 2)]
    assert ledger.rows(COUNTS) == []


@pytest.mark.parametrize("born", [100, 30], ids=["in that second", "while the watch was silent"])
def test_a_pod_that_was_bound_unseen_just_before_a_gap_is_billed(born):
    seen = a_pod("seen", born=born, status=ended(100))
    cluster = Cluster(Told(), Policy(30, 90))
    cluster.relist(at(0), [N1], [], [])
    cluster.lose_contact(at(100.3))
    events = cluster.relist(at(9000), [N1], [], [seen, a_pod("p", born=born, status=ended(8000))])
    runs = [(one.job, one.at) for one in events if isinstance(one, JobStarted | JobFinished)]
    assert runs == [("p", at(100.3) + 1), ("p", at(8000))]


def test_a_node_that_is_deleted_and_comes_back_has_its_pods_again():
    story = Story(1, a_pod("p"))
    story.events += story.cluster.remove_node(story.tick(), N1)
    story.set(a_pod("q"))
    assert [row.worker for row in Ledger().fold(story.events).rows(POOLS)] == ["quota/lab/q"]
    story.events += story.cluster.set_node(story.tick(), N1)
    assert [row.job for row in Ledger().fold(story.events).rows(JOBS, worker="n1")] == ["p", "q"]


def test_a_quota_that_is_changed_or_deleted_takes_its_jobs_along():
    story = Story(2, a_pod("p", cpu=2))
    story.events += story.cluster.set_quota(story.tick(), a_quota(1, "pods"))
    assert Ledger().fold(story.events).rows(POOLS)[1].reserved == {"pods": 1}
    story.events += story.cluster.set_quota(story.tick(), a_quota(0, "services"))
    assert [row.worker for row in Ledger().fold(story.events).rows(POOLS)] == ["n1"]


def test_a_pod_past_the_limits_of_an_event_stops_nothing_and_accuses_nobody():
    many = {f"a.example/r{number}": "1" for number in range(300)}
    story = Story()
    story.charge(9 * 10**18)
    story.set(a_pod("greedy", container(**many, cpu="9E", memory="8Ei")))
    story.wait(200)
    story.assert_nothing_differed()
    reserved = Ledger().fold(story.events).rows(POOLS)[0].reserved
    assert (len(reserved), reserved["cpu"], reserved["mem"]) == (256, 2**53 - 1, 2**53 - 1)


@pytest.mark.parametrize(("version", "cpus"), [((1, 36), 6), ((1, 37), 4)])
def test_containers_that_trade_cpus_count_as_that_release_has_it(version, cpus):
    had = [
        {"name": name, "resources": {"requests": {"cpu": cpu}}, "allocatedResources": {"cpu": cpu}}
        for name, cpu in (("a", "1"), ("b", "3"))
    ]
    wants = container("a", cpu="3"), container("b", cpu="1")
    trading = a_pod("p", *wants, status={"containerStatuses": had}, version=version)
    assert trading.reserved["cpu"] == cpus


def test_a_whole_pod_that_shrinks_holds_its_node_until_it_has():
    status = {"resources": {"requests": {"cpu": "2500m"}}}
    shrinking = a_pod("p", resources={"requests": {"cpu": "2"}}, status=status, version=(1, 36))
    assert (shrinking.reserved["cpu"], shrinking.requests["cpu"]) == (Decimal("2.5"), 2000)
