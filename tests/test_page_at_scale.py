"""The page on a live cluster of 10,000 workers, in a real Chromium."""

import re
import threading
import time
from itertools import count

import pytest
from playwright.sync_api import expect

from resledger.streams import BlockingProducer

from page_browsing import (
    PHONE,
    button,
    cells,
    link,
    listed,
    publish,
    readout,
    settle,
    unreadable,
    visit,
)
from page_clusters import leak, ten_thousand_workers
from support import Workers, event


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    publish(folder / "ledger.db", *ten_thousand_workers(time.time()))
    with Workers(folder) as workers:
        yield workers.start(folder / "ledger.db").url, folder / "ledger.db"


@pytest.fixture
def url(cluster):
    return cluster[0]


@pytest.fixture
def busy(cluster):
    """Jobs keep starting on n5, which reports each."""
    stopping = threading.Event()

    def work():
        with BlockingProducer(cluster[1]) as producer:
            for number in count(1):
                at, used = time.time(), {"cpu": number}
                producer.publish(
                    event("job_started", at, "n5", job=f"b{number}", reserved={"cpu": 1}),
                    event("pool_reported", at, "n5", in_use=used),
                )
                if stopping.wait(0.3):
                    return

    thread = threading.Thread(target=work)
    thread.start()
    yield
    stopping.set()
    thread.join()


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def tab_to(page, pattern):
    """How many presses of Tab it took."""
    for presses in range(1, 60):
        page.keyboard.press("Tab")
        if re.match(pattern, focused(page).strip()):
            return presses
    raise AssertionError(f"Tab does not reach {pattern}")


def test_by_keyboard(page, url):
    visit(page, url)
    page.keyboard.press("Tab")
    assert focused(page) == "Skip to the content"
    page.keyboard.press("Enter")
    assert tab_to(page, r"n9\d{3}$") < 35
    worker = focused(page)
    page.keyboard.press("Enter")
    expect(page.locator(".sentence")).to_contain_text("never released job leaky")
    expect(page.locator("h1")).to_be_focused()
    settle(page)
    tab_to(page, "Figures of cpu")
    assert readout(page).endswith("Ledger 0, Scheduler 3, Difference +3")
    page.keyboard.press("ArrowLeft")
    assert readout(page).endswith("Ledger 3, Scheduler 3, Difference 0")
    page.go_back()
    expect(link(page, worker)).to_be_focused()
    assert tab_to(page, "Map") < 15
    for key in "End", "ArrowLeft", "ArrowLeft":
        page.keyboard.press(key)
    expect(page.locator(".pointed")).to_have_text("n9997: OK, drifting, cpu 0 of 256")
    expect(page.locator(".ring")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("n9997")


def test_lists_are_read_to_their_end_and_back_keeps_the_place(page, url):
    for address, name, last in (
        ("episodes", "episodes", "120"),
        ("?worker=n1", "running jobs", "230"),
    ):
        visit(page, url, address)
        page.get_by_role("group", name=f"Pages of {name}").get_by_text("Last").click()
        expect(page.get_by_text(f"to {last} of {last} rows")).to_be_visible()
    visit(page, url, "workers")
    button(page, "Last").click()
    expect(listed(page, "workers").last).to_contain_text("n9999")
    button(page, "Jobs").click()
    expect(listed(page, "workers").first).to_contain_text("230 of 256")
    page.get_by_label("Filter workers").fill("DRIFTING")
    button(page, "Worker").click()
    button(page, "Next").click()
    expect(page.get_by_text("51 to 100 of 120 rows, filtered from 10,000")).to_be_visible()
    rows = cells(page, "workers")
    link(page, "n9970").scroll_into_view_if_needed()
    place = (
        link(page, "n9970").bounding_box()["y"] - page.locator("header").bounding_box()["height"]
    )
    link(page, "n9970").click()
    expect(page.locator("h1")).to_have_text("n9970")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(link(page, "n9970")).to_be_in_viewport()
    assert cells(page, "workers") == rows
    assert page.evaluate("scrollY") > place


def test_on_a_phone(page, url):
    page.set_viewport_size(PHONE)
    visit(page, url)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert unreadable(page) == []
    page.locator(".pointed").scroll_into_view_if_needed()
    expect(page.locator(".freshness")).to_be_in_viewport(ratio=1)
    page.locator(".map canvas").click(position={"x": 9 * 3 + 4, "y": 4})
    expect(page.locator("h1")).to_have_text("n3")


def test_updates_leave_zoom_focus_typing_and_selection_alone(page, url, busy):
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 5))
    visit(page, url, f"?worker=n5&since={since}")
    first_job, chart = listed(page, "running jobs").first, page.get_by_role("slider")
    expect(page.get_by_text("Ledger, at each report")).to_be_visible()

    def await_update():
        stops, tally = chart.get_attribute("aria-valuemax"), page.locator(".tally").first
        rows = tally.inner_text()
        expect(chart).not_to_have_attribute("aria-valuemax", stops)
        expect(tally).not_to_have_text(rows)

    page.get_by_label("Until").fill("2031-01-01T00:00")
    for key in "Home", "ArrowRight":
        chart.press(key)
    told = readout(page)
    first_job.evaluate("(row) => getSelection().selectAllChildren(row)")
    selected = page.evaluate("String(getSelection())")
    await_update()
    assert page.evaluate("String(getSelection())") == selected != ""
    expect(chart).to_be_focused()
    assert readout(page) == told
    assert page.get_by_label("Until").input_value() == "2031-01-01T00:00"
    start = page.locator(".panel > div").first.evaluate("(box) => box.plot.scales.x.min")
    assert time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start)) == since


def test_a_click_outlasts_an_update_that_moves_its_row(page, cluster):
    visit(page, cluster[0], "?open-episodes.sort=Worker")
    page.evaluate("{ const now = Date.now(); Date.now = () => now; }")  # The press stays short.
    witness = page.context.new_page()
    visit(witness, cluster[0], "?open-episodes.sort=Worker")
    first = listed(page, "open episodes").first.get_by_role("link").first
    worker = first.inner_text()
    first.hover()
    page.mouse.down()
    publish(cluster[1], *leak("added", time.time() - 50))
    expect(listed(witness, "open episodes").first).to_contain_text("added")
    page.mouse.up()
    expect(page.locator("h1")).to_contain_text(f"{worker}: episode")
    publish(cluster[1], event("worker_status", time.time(), "added", status="REMOVED"))
    expect(listed(witness, "ended episodes")).to_contain_text("added")
