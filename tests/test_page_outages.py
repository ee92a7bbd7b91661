"""The page stays up to date, or says that it is not, in a real Chromium."""

import re
import signal
import time

import confluent_kafka
from playwright.sync_api import expect

from resledger.infra.kafka import LocalKafka
from resledger.schemas import WorkerDeclared, micros

from brokers import SMALL_BROKER, SMALL_JAVA, lasting_port
from page_browsing import button, link, listed, nginx, publish, saved, visit
from page_clusters import leak
from support import event

TOKEN = "a-token-that-is-long-enough"


def declared(*names, ago=0):
    return [
        event("worker_declared", time.time() - ago, name, capacity={"cpu": 4}) for name in names
    ]


def expect_stale(page, words=""):
    banner = page.get_by_role("alert").filter(has_text=re.compile(f"Not up to date: .*{words}"))
    expect(banner).to_be_in_viewport()


def expect_current(page, log, worker):
    """No warning, and a new worker shows."""
    publish(log, *declared(worker))
    expect(link(page, worker)).to_be_visible()
    expect(page.locator(".banner.stale")).to_have_count(0)


def test_from_empty_to_a_dead_bridge_a_hung_service_and_a_stopped_one(page, embedded_log, workers):
    worker = workers.start(embedded_log, port=lasting_port())
    page.add_init_script("delete window.SharedWorker")  # As in some browsers for phones.
    visit(page, worker.url)
    expect(page.get_by_text("No workers yet")).to_be_visible()
    expect(page.locator(".freshness")).to_have_text("No events yet")
    publish(embedded_log, WorkerDeclared(micros(time.time() - 100), "matlab", {}, kind="license"))
    expect(page.get_by_text("No workers that are machines")).to_be_visible()
    publish(embedded_log, *declared(*(f"n{n}" for n in range(40)), ago=94))
    expect(page.locator(".freshness")).to_have_text(re.compile(r"Newest event [1-4] min"))
    expect(page.get_by_role("alert")).to_contain_text("check its bridge")
    visit(page, worker.url, "workers")
    expect_current(page, embedded_log, "a")
    expect(page.get_by_role("alert")).to_have_text("")
    link(page, "n39").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 200
    worker.process.send_signal(signal.SIGSTOP)
    expect_stale(page, "does not answer")
    expect(page.locator(".freshness")).to_be_in_viewport()
    worker.process.send_signal(signal.SIGCONT)
    expect_current(page, embedded_log, "b")
    worker.stop()
    expect_stale(page, "does not answer")
    publish(embedded_log, event("worker_status", time.time(), "a", status="REMOVED"))
    workers.start(embedded_log, port=worker.port)
    expect_current(page, embedded_log, "c")
    expect(listed(page, "workers").first).to_contain_text("b")
    publish(embedded_log, *declared("early", ago=-1800))
    expect(page.locator(".freshness")).to_have_text(re.compile(r"Newest event \d+ min.* ahead"))
    expect(page.get_by_role("alert")).to_contain_text("check the clock")


def test_more_windows_than_connections_all_stay_live(page, embedded_log, workers):
    publish(embedded_log, *declared("n1"))
    url = workers.start(embedded_log).url
    windows = [page, *(page.context.new_page() for _ in range(7))]
    for window in windows:
        visit(window, url, "?worker=n1")
    publish(embedded_log, event("worker_status", time.time(), status="CLOSED", reason="to fix"))
    for window in windows:
        expect(window.locator(".facts")).to_contain_text("CLOSED to fix")
        expect(listed(window, "statuses").first).to_contain_text("to fix")


def test_with_a_token_behind_a_tls_proxy(page, embedded_log, workers, monkeypatch, tmp_path):
    monkeypatch.setenv("RESLEDGER_TOKEN", TOKEN)
    publish(embedded_log, *leak("n1", time.time() - 10))
    worker = workers.start(embedded_log, port=lasting_port())
    with nginx(tmp_path, worker.url) as url:
        page.goto(f"{url}#/workers")
        field = page.get_by_label("needs its token")
        for token, told in ("wrong", r"wrong\.$"), (f"“{TOKEN}”", "curly quote"):
            field.fill(token)
            field.press("Enter")
            expect(page.get_by_role("alert")).to_have_text(re.compile(told))
        field.fill(f" {TOKEN} ")
        button(page, "Open").click()
        expect_current(page, embedded_log, "a")
        assert saved(page, "CSV").read_text().splitlines()[1].startswith("a,OK")
        page.reload()
        expect_current(page, embedded_log, "b")

        other = page.context.new_page()  # It is not asked for the token again.
        other.goto(f"{url}#/episodes")
        expect(listed(other, "episodes")).to_contain_text("never released job leaky")
        other.close()

        worker.stop()
        expect_stale(page, "a proxy answered 502")
        (tmp_path / "maintenance").touch()
        expect_stale(page, "a proxy answered 503")
        workers.start(embedded_log, port=worker.port)
        (tmp_path / "maintenance").unlink()
        expect_current(page, embedded_log, "c")


def test_through_a_rebalance_a_broker_outage_and_a_paused_fold(
    page, can_launch_kafka, workers, tmp_path, monkeypatch
):
    monkeypatch.setenv("RESLEDGER_REGISTRY", f"http://127.0.0.1:{lasting_port()}")  # It is away.
    with LocalKafka(tmp_path / "kafka", lasting_port(), SMALL_BROKER, (), SMALL_JAVA) as kafka:
        log = f"kafka://{kafka.server}/page"
        first, second = workers.service(log, "--partitions", 2)
        publish(log, *declared(*(f"n{n}" for n in range(20))))
        visit(page, first.url, "workers")
        expect(listed(page, "workers")).to_have_count(20)

        second.kill()
        expect_stale(page)
        assert listed(page, "workers").count() == 20  # Never a part of the cluster.
        expect_current(page, log, "a")

        kafka.send_signal(signal.SIGKILL)
        kafka.stop()
        expect_stale(page)
        kafka.start()
        expect_current(page, log, "b")
        expect(listed(page, "workers")).to_have_count(22)

        producer = confluent_kafka.Producer({"bootstrap.servers": kafka.server})
        producer.produce("page.events", b"\0\0\0\0\x63x", b"n1", partition=0)  # Needs the registry.
        assert producer.flush(60) == 0
        expect_stale(page, "the fold is paused")
        first.kill()
        kafka.send_signal(signal.SIGKILL)
