"""Investigating a small cluster on the page, in a real Chromium."""

import csv
import json
import re
import subprocess
from bisect import bisect_left, bisect_right
from decimal import Decimal
from urllib.parse import quote

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from resledger.schemas import micros

from page_browsing import (
    PHONE,
    button,
    cells,
    ink,
    link,
    listed,
    publish,
    readout,
    saved,
    settle,
    unreadable,
    visit,
)
from page_clusters import FORMULA, MARKUP, SIMULATION, START, oddities
from support import RESLEDGER, Workers, ask, run

EPISODE = "?worker=old1&resource=cpu&basis=charged&episode=2026-01-01T01:40:03Z"
# The address and the title of every view.
VIEWS = {
    "": "Overview",
    "episodes": "Episodes",
    "findings": "Findings",
    "workers": "Workers",
    "?worker=n6": "n6",
    EPISODE: "old1: episode of 2026-01-01 01:40:03",
    "jobs?user=ada": "Jobs: user ada",
    "partitions": "Partitions",
    "accounts": "Accounts",
    "counters?at=2026-01-01T00:05:00Z": "Counters",
    "fit?account=ml&partition=gpu&need=gpu=2": "Fit",
    "usage": "Usage",
    "utilization": "Utilization",
    "efficiency?by=account": "Efficiency",
    "changes": "Changes",
    "find?name=gpu": "Names with “gpu”",
    "absent": "No such view",
    "usage?since=yesterday": "No such time",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    run("simulate", "--to", folder / "ledger.db", *SIMULATION)
    publish(folder / "ledger.db", *oddities())
    with Workers(folder) as workers:
        yield workers.start(folder / "ledger.db").url, folder / "ledger.db"


@pytest.fixture
def url(cluster):
    return cluster[0]


def test_every_view_has_a_title_fits_a_phone_and_passes_axe(page, url):
    axe = Axe()
    rules = {"resultTypes": ["violations"], "rules": {"target-size": {"enabled": True}}}
    for address, title in VIEWS.items():
        for scheme, size in ("light", {"width": 1280, "height": 800}), ("dark", PHONE):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size(size)
            visit(page, url, address)
            expect(page).to_have_title(f"{title} · resledger")
            found = axe.run(page, options=rules)
            assert not found.violations_count, f"{address}, {scheme}: {found.generate_report()}"
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], address
        assert unreadable(page) == [], address


def replayed_reports(log, worker):
    """The time, the ledger's cpu and the scheduler's, from a replay that uses no history."""
    story = ask("explain", log, worker, "--around", START, "--context", 10**6)
    return [
        (micros(one["at"]) / 1e6, one["ledger"].get("cpu", 0), one["reported"]["cpu"])
        for one in story["timeline"]
        if one["reported"]
    ]


def assert_draws(page, panel, colour, expected, longest_line):
    """Each point is drawn, and nothing but short lines between neighbours is."""
    drawn, (seconds, amount) = ink(page, panel, colour)
    near, times = 5 * seconds, [at for at, _ in expected]
    drawn_times = [at for at, _ in drawn]
    for at, value in expected:
        around = drawn[bisect_left(drawn_times, at - near) : bisect_right(drawn_times, at + near)]
        assert any(abs(y - value) <= 5 * amount for _, y in around), (colour, at, value)
    reach = near + longest_line
    for at, y in drawn:
        around = expected[bisect_left(times, at - reach) : bisect_right(times, at + reach)]
        values = [value for _, value in around]
        assert values, f"{colour} is drawn at {at}, far from any report"
        assert min(values) - 6 * amount <= y <= max(values) + 6 * amount, (colour, at, y)


@pytest.mark.parametrize(("worker", "interval"), [("n6", 10), ("gpu3", 60)])
def test_the_chart_draws_what_a_replay_gives_and_nothing_else(page, cluster, worker, interval):
    reports = replayed_reports(cluster[1], worker)
    visit(page, cluster[0], f"?worker={worker}&resource=cpu")
    page.get_by_role("slider").press("Home")
    assert_draws(page, 0, "ledger", [(at, ours) for at, ours, _ in reports], interval)
    assert_draws(page, 0, "scheduler", [(at, theirs) for at, _, theirs in reports], interval)
    assert_draws(page, 1, "drift", [(at, theirs - ours) for at, ours, theirs in reports], interval)


def test_a_freeze_with_no_report_since_is_shaded(page, url):
    visit(page, url, "?worker=gpu3&resource=cpu")
    shaded = """(box, at) => {
        const [x, y] = [box.plot.valToPos(at, "x", true), box.plot.valToPos(17.3, "y", true)];
        const [red, , blue] = box.plot.ctx.getImageData(x, y, 1, 1).data;
        return red > 200 && blue < 50;
    }"""
    chart = page.locator(".panel > div").first
    found = [chart.evaluate(shaded, START + 60 * minute) for minute in (50, 89, 91, 119)]
    assert found == [False, False, True, True]


def test_the_time_axis_goes_to_the_only_panel_of_a_resource_with_no_reports(page, url):
    visit(page, url, "?worker=gpu3&resource=cpu")
    link(page, "gpu").first.click()
    expect(page.get_by_text("The scheduler has not reported on gpu")).to_be_visible()
    assert page.locator(".panel > div").evaluate("(box) => box.plot.height == box.clientHeight")


def test_from_the_overview_to_a_bug_report(page, url, tmp_path):
    visit(page, url)
    headings = page.get_by_role("heading", level=2).all_inner_texts()
    assert headings[:3] == ["Open episodes", "Open findings", "Episodes that ended lately"]
    assert headings[-1] == "Map"
    expect(listed(page, "open findings").filter(has_text="gpu1").first).to_contain_text("9001")
    page.get_by_label("Filter ended episodes").fill("n2 2222")
    link(page, "n2").click()
    expect(page.locator(".sentence")).to_contain_text("The scheduler never released job 2222")
    settle(page)
    assert re.fullmatch(r"Time \(UTC\) 2026-01-01 01:39:30, .*, Difference \+1", readout(page))
    drawn, _ = ink(page, 1, "drift")
    assert drawn[-1][0] - drawn[0][0] < 120  # The chart has moved to it.
    assert [row[1:3] + row[4:5] for row in cells(page, "steps")] == [
        ["+1", "missed-release", "2222"]
    ]
    assert cells(page, "candidates")[0][:2] == ["missed-release", "2222"]
    expect(listed(page, "events").filter(has_text="culprit")).to_contain_text("job 2222")
    report = saved(page, "Export for a bug report").rename(tmp_path / "bug.jsonl")
    assert {one["job"] for one in ask("audit", report, status=3)["episodes"]} == {"2222"}
    link(page, "The worker just before").click()
    expect(listed(page, "running jobs").filter(has_text="2222")).to_have_count(1)


def test_a_long_cell_is_cut_short_until_it_is_asked_for(page, url):
    visit(page, url, "findings?open-findings.filter=2597_198")
    row = listed(page, "open findings")
    expect(row).not_to_contain_text("2597_198 is gone")
    button(page, "and 2 more").click()
    expect(row).to_contain_text("2597_198 is gone")


def test_a_drag_zooms_and_back_undoes_it(page, url):
    visit(page, url, "?worker=n6&resource=cpu")
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_label("From (UTC)")).to_have_value(re.compile("T(00:59|01:00)"))
    expect(page.get_by_label("Until")).to_have_value(re.compile("T01:(29|30)"))
    chart = page.get_by_role("slider")
    expect(chart).to_have_attribute("aria-valuemax", re.compile(r"^1[78]\d$"))
    page.go_back()
    expect(chart).to_have_attribute("aria-valuemax", "719")


def test_a_removed_worker_keeps_its_past(page, url):
    visit(page, url, "workers")
    assert cells(page, "removed workers") == [["old1", "2026-01-01 01:50:00", "sold"]]
    link(page, "old1").click()
    expect(page.get_by_text("It was removed at 2026-01-01 01:50:00 UTC: sold.")).to_be_visible()
    expect(listed(page, "episodes")).to_contain_text("worker removed")
    visit(page, url, "?worker=old2")
    expect(page.get_by_text("The log has no worker of this name.")).to_be_visible()


def test_names_stay_text_and_amounts_stay_exact(page, url):
    visit(page, url)
    link(page, MARKUP).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    page.reload()
    settle(page)
    exact = f"Ledger {2**54 - 3:,}, Scheduler {2**54 - 1:,}, Difference +2"
    assert readout(page).endswith(exact)
    assert cells(page, "events")[-1][2:5] == [f"{2**54 - 3:,}", f"{2**54 - 1:,}", "+2"]
    expect(listed(page, "running jobs").filter(has_text=MARKUP)).to_contain_text("__proto__ 1")
    expect(page.locator("main img, main script")).to_have_count(0)
    link(page, FORMULA).click()
    expect(listed(page, "runs")).to_contain_text(MARKUP)
    (row,) = csv.DictReader(saved(page, "CSV").read_text().splitlines())
    assert (row["job"], row["account"]) == (MARKUP, f"'{FORMULA}")
    assert row["reserved.tokens"] == str(2**53 - 1)
    visit(page, url, "counters")
    assert cells(page, "counters")[0][:5] == [
        "quota/ml",
        "quota",
        "OK drifting",
        "1",
        "0.0625 of 2",
    ]
    link(page, "quota/ml").click()
    expect(page.get_by_role("slider")).to_have_attribute(
        "aria-valuetext", re.compile(r"\+0\.1875$")
    )


@pytest.mark.parametrize(
    ("text", "name", "list_name", "shows"),
    [
        ("GPU2", "gpu2", "statuses", "bad fan"),
        ("old", "old1", "episodes", "never released job leaky"),
        ("9100", "9100", "runs", "9100_7"),
        ("9107", "9107", "runs", "9100_7"),
        ("phys", "physics", "running jobs", "physics"),
    ],
)
def test_finding_by_name(page, url, text, name, list_name, shows):
    visit(page, url, "counters")
    page.get_by_role("searchbox", name="Find a worker").fill(text)
    page.keyboard.press("Enter")
    link(page, name).click()
    expect(listed(page, list_name).first).to_contain_text(shows)


def test_the_map_tells_idle_from_closed_and_from_having_none(page, url):
    visit(page, url, "?resource=gpu")
    cell, looks = page.locator(".map a"), {}
    picture = """(link) => {
        const { offsetLeft: x, offsetTop: y, offsetWidth: width } = link.lastChild;
        return link.firstChild.getContext("2d").getImageData(x, y + 20, width, 20).data.join();
    }"""
    cell.focus()
    for _ in range(5):
        cell.press("ArrowRight")
        looks[page.locator(".pointed").inner_text()] = cell.evaluate(picture)
    assert list(looks) == [
        "gpu1: OK, gpu 3 of 4",
        "gpu2: CLOSED (bad fan), gpu 0 of 4",
        "gpu3: UNAVAIL (not responding), gpu 0 of 4",
        "gpu4: OK, gpu 0 of 4",
        "n1: OK, has no gpu",
    ]
    assert len(set(looks.values())) == 5
    visit(page, url, "?resource=__proto__")
    cell.press("Home")
    expect(page.locator(".pointed")).to_contain_text("__proto__ 1 of no declared capacity")


def hours(seconds, unit=1):
    text = f"{Decimal(seconds) / 3600 / unit:,.2f}"
    return "<0.01" if seconds and text == "0.00" else text


def answer(command, url, *arguments):
    printed = run(command, "--from", url, "--format", "json", *arguments).stdout
    return json.loads(printed, parse_float=Decimal)


def test_usage_and_its_chart_and_csv_are_the_commands(page, url):
    period = ["--by", "user", "--since", START + 600, "--until", START + 7000]
    visit(page, url, "usage")
    page.get_by_label("By").select_option("user")
    button(page, "Show").click()
    button(page, "Other period").click()
    page.get_by_label("From (UTC)").fill("2026-01-01T00:10")
    page.get_by_label("Until").fill("2026-01-01T01:56:40")
    button(page, "Set").click()
    expect(page.get_by_text("until 2026-01-01 01:56:40")).to_be_visible()
    settle(page)
    rows = [row for row in answer("usage", url, *period) if "cpu" in row["reserved_seconds"]]
    rows.sort(key=lambda row: -row["reserved_seconds"]["cpu"])
    expected = [[row["user"] or "-", hours(row["reserved_seconds"]["cpu"])] for row in rows]
    assert [row[:2] for row in cells(page, "usage")][: len(rows)] == expected
    printed = run("usage", "--from", url, "--format", "csv", *period).stdout
    assert saved(page, "CSV").read_text() == printed
    last_hour = answer("usage", url, "--by", "user", "--since", START + 3600, *period[-2:])
    cpu = {row["user"]: row["reserved_seconds"].get("cpu", 0) for row in last_hour}
    largest = [row["user"] for row in rows[:6]]
    others = sum(seconds for user, seconds in cpu.items() if user not in largest)
    layers = [*(f"{user} {hours(cpu[user])}" for user in largest), f"All others {hours(others)}"]
    assert readout(page).split(", ") == ["Hour (UTC) 2026-01-01 01:00", *layers]
    axis = page.locator(".panel > div").evaluate("({ plot }) => plot.scales.x")
    assert (axis["min"], axis["max"]) == (START + 600, START + 7000)  # No bar is a whole hour.


def test_utilization_and_efficiency(page, url):
    hour = "since=2026-01-01T00:45:00Z&until=2026-01-01T01:45:00Z"
    visit(page, url, f"utilization?{hour}&partition=gpu&resource=gpu&bucket=day")
    assert cells(page, "utilization") == [
        ["allocated", "-", "3.00", "18.8%"],
        ["idle", "-", "9.00", "56.3%"],
        ["drained", "bad fan", "3.00", "18.8%"],
        ["down", "not responding", "1.00", "6.3%"],
    ]
    assert readout(page).endswith("allocated 18.8%, idle 56.3%, drained 18.8%, down 6.3%")
    visit(page, url, "efficiency?by=account&last=all")
    worst = answer("efficiency", url, "--by", "account")[0]
    reserved, share = hours(worst["reserved_seconds"], 2**30), f"{worst['peak_share']:.1%}"
    row = cells(page, "efficiency")[0]
    assert worst["peak_share"] > 1  # So nothing was unneeded.
    assert (row[0], row[1], row[3], row[4]) == (worst["account"], reserved, share, "0.00")
    expect(page.locator(".bars dd").first).to_have_text(f"{share} of {reserved}")


def test_fit_partitions_accounts_changes_and_the_past(page, url):
    visit(page, url, "fit")
    for label, text in ("Account", "ml"), ("Partition", "gpu"), ("Needs", "gpu=two"):
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("'gpu=two' is not a need")
    page.get_by_label("Needs").fill("gpu=2")
    page.keyboard.press("Enter")
    expect(page.get_by_text("1 of 4 workers could take it now.")).to_be_visible()
    fits = [row[:2] for row in cells(page, "workers")]
    assert fits == [["gpu4", "yes"], ["gpu1", "no"], ["gpu2", "no"], ["gpu3", "no"]]
    visit(page, url, "changes?changes.filter=" + quote("bad fan"))
    link(page, "2026-01-01 01:00:00").click()
    expect(page.get_by_text("This is the cluster as of 2026-01-01 01:00:00 UTC.")).to_be_visible()
    page.get_by_role("link", name="Partitions").click()
    gpu = listed(page, "partitions").filter(has_text="gpu")
    expect(gpu).to_contain_text("3 of 16")
    page.get_by_label("As of").fill("2026-01-01T00:35")
    button(page, "Go").click()
    expect(gpu).to_contain_text("2 of 16")
    page.get_by_role("link", name="Accounts").click()
    expect(listed(page, "accounts").filter(has_text="science")).to_contain_text("ml")
    expect(link(page, FORMULA)).to_have_count(0)
    visit(page, url, "find?name=gpu2&at=2026-01-01T00:35:00Z")
    assert cells(page, "workers") == [["gpu2", "machine", "OK"]]
    expect(page.get_by_text("This is the cluster as of 2026-01-01 00:35:00 UTC.")).to_be_visible()
    page.get_by_role("link", name="Accounts").click()
    page.get_by_role("link", name="Back to now").click()
    expect(link(page, FORMULA)).to_be_visible()


def test_the_demo_leads_to_its_story(page):
    command = [*RESLEDGER, "demo", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = next(line for line in demo.stdout if "The page is at" in line)
            page.goto(said.split()[4].rstrip(","))
            expect(listed(page, "open episodes").first).to_contain_text("2026-09-15 08:5")
            listed(page, "ended episodes").first.get_by_role("link", name="n2", exact=True).click()
            expect(page.locator(".sentence")).to_contain_text(
                "sample of job 4242 to the frozen pool"
            )
        finally:
            demo.terminate()
    assert demo.returncode == 0
