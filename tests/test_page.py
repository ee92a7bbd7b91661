"""The page, in a real Chromium."""

import re
import subprocess

from playwright.async_api import expect

from resledger.schemas import WorkerDeclared
from resledger.streams import Producer

from support import RESLEDGER, SCENARIOS, event, run

INCIDENT = next(path for path in SCENARIOS if path.stem == "tick-while-frozen")
PATIENCE = 30_000
expect.set_options(timeout=PATIENCE)

# How many of the chart's pixels have exactly this colour.
PIXELS = """([red, green, blue]) => {
    const canvas = document.querySelector("canvas");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((_, i) => i % 4 == 0 && data[i] == red && data[i + 1] == green && data[i + 2] == blue).length;
}"""  # noqa: E501


async def test_from_empty_through_an_incident_to_a_stopped_service(page, embedded_log, workers):
    worker, lines = workers.start(embedded_log), INCIDENT.read_text().splitlines(keepends=True)
    await page.goto(worker.url)
    await expect(page.get_by_text("No workers yet")).to_be_visible()
    run("publish", "--from", "-", "--to", embedded_log, stdin="".join(lines[:14]))
    await expect(page.locator(".map .cell")).to_have_class("cell frozen drifting")
    await expect(page.locator(".episodes")).to_contain_text("+4.0 GiB")
    await page.get_by_role("link", name="n1", exact=True).click()
    assert "worker=n1&resource=mem" in page.url
    await page.reload()
    await expect(page.get_by_role("heading", name="n1: RECONCILING")).to_be_visible()
    run("publish", "--from", "-", "--to", embedded_log, stdin="".join(lines[14:]))
    await expect(page.locator(".episodes")).to_contain_text("2026-09-15 09:00:41")
    await expect(page.locator("strong")).to_have_text("a")
    shade, ledger, scheduler, culprit = (253, 238, 196), (21, 88, 176), (201, 42, 42), (28, 36, 48)
    for colour in shade, ledger, scheduler, culprit:
        await page.wait_for_function(f"(colour) => ({PIXELS})(colour) > 200", arg=colour)
    worker.stop()
    await expect(page.get_by_role("alert")).to_contain_text("Not up to date")
    workers.start(embedded_log, port=worker.port)
    await expect(page.get_by_role("alert")).to_be_hidden()
    await page.goto(worker.url + "/#/?worker=absent")
    await expect(page.get_by_text("There is no such worker")).to_be_visible()


async def test_with_a_token_and_names_that_are_markup(page, embedded_log, workers, monkeypatch):
    name, job = "<img src=x onerror=alert(1)>&#/?", "<script>alert(1)</script>"
    async with Producer(embedded_log) as producer:
        await producer.publish(event("job_started", 1, name, job=job, reserved={"__proto__": 1}))
    monkeypatch.setenv("RESLEDGER_TOKEN", "a-token-that-is-long-enough")
    await page.goto(workers.start(embedded_log).url)
    for token in "wrong", "a-token-that-is-long-enough":
        await page.get_by_label("needs its token").fill(token)
        await page.get_by_role("button").click()
    await page.locator(".map .cell").click()
    await expect(page.get_by_role("heading", name=f"{name}: OK")).to_be_visible()
    await expect(page.get_by_role("cell", name=job)).to_be_visible()
    await expect(page.locator("main img, main script")).to_have_count(0)
    await expect(page.get_by_text("has not reported on this worker")).to_be_visible()


async def test_counters_are_listed_and_not_on_the_map(page, embedded_log, workers):
    async with Producer(embedded_log) as producer:
        await producer.publish(
            WorkerDeclared(1, "quota/ml", {"cpu": 2}, kind="quota"),
            *(
                event("job_started", 2, name, job="a", reserved={"cpu": 0.0625})
                for name in ("n1", "quota/ml")
            ),
            *(event("pool_reported", at, "quota/ml", in_use={"cpu": 0.25}) for at in (3, 4)),
        )
    await page.goto(workers.start(embedded_log).url)
    await expect(page.locator("#summary")).to_have_text(
        "1 workers, 0 frozen, 1 counters, 1 drifting"
    )
    await expect(page.locator(".map .cell")).to_have_count(1)
    await expect(page.locator(".counters")).to_contain_text("OK, driftingcpu 0.0625cpu 2")
    await expect(page.locator(".episodes")).to_contain_text("+0.1875")
    await page.locator(".counters a").click()
    await expect(page.get_by_role("heading", name="quota/ml (quota): OK")).to_be_visible()
    await expect(page.locator("canvas")).to_be_visible()


async def test_ten_thousand_workers(page, embedded_log, workers):
    async with Producer(embedded_log) as producer:
        declared = (
            event("worker_declared", 1, f"n{n}", capacity={"cpu": 4}) for n in range(10_000)
        )
        await producer.publish(*declared)
        await page.goto(workers.start(embedded_log).url)
        await expect(page.locator(".map .cell")).to_have_count(10_000)
        await producer.publish(
            event("job_started", 2, "n9999", job="a", reserved={"cpu": 3}),
            event("worker_status", 2, "n0", status="REMOVED"),
        )
    await expect(page.locator(".map .cell")).to_have_count(9_999)
    await expect(page.locator(".map .cell").last).to_have_attribute("style", re.compile("75%"))


async def test_the_demo_serves_it(page):
    command = [*RESLEDGER, "demo", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = next(line for line in demo.stdout if "The page is at" in line)
            await page.goto(said.split()[4].rstrip(","))
            await expect(page.locator(".map .cell")).to_have_count(303)
            await expect(page.locator(".map .drifting").first).to_be_visible()
        finally:
            demo.terminate()
    assert demo.returncode == 0
