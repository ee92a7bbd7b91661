"""A real Chromium, a real nginx, and reading the page as a user does."""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import expect, sync_playwright

from resledger.streams import BlockingProducer

from brokers import lasting_port

PATIENCE = 60_000  # A rebalance on a busy machine can take half of this.
PHONE = {"width": 360, "height": 740}
CERTIFICATE = trustme.CA().issue_cert("127.0.0.1")
expect.set_options(timeout=PATIENCE)

# Leaves each chart's uPlot on its element, so that a test can read the axes.
_KEEP_PLOTS = """{
    let wrapped;
    const construct = (real, given) => (given[2].plot = new real(...given));
    Object.defineProperty(window, "uPlot", {
        get: () => wrapped,
        set: (real) => (wrapped = new Proxy(real, { construct })),
    });
}"""
# The time and the value of each pixel in a colour of the style sheet, and those of one pixel.
_INK = """(box, name) => {
    const { ctx, bbox } = box.plot, at = (pixel, axis) => box.plot.posToVal(pixel, axis, true);
    const sample = new OffscreenCanvas(1, 1).getContext("2d");
    sample.fillStyle = getComputedStyle(box).getPropertyValue(name);
    sample.fillRect(0, 0, 1, 1);
    const colour = sample.getImageData(0, 0, 1, 1).data, points = [];
    const { data, width } = ctx.getImageData(0, 0, ctx.canvas.width, ctx.canvas.height);
    const isInk = (i) => colour.every((part, n) => Math.abs(data[4 * i + n] - part) < 70);
    for (let x = Math.ceil(bbox.left); x <= bbox.left + bbox.width; x++)
        for (let y = bbox.top - 3; y <= bbox.top + bbox.height + 3; y++)
            if (isInk(Math.round(y) * width + x)) points.push(at(x, "x"), at(y, "y"));
    return [points.join(), at(1, "x") - at(0, "x"), at(0, "y") - at(1, "y")];
}"""
# The words in lists that are split over two lines, and the lists that are wider than their boxes.
_UNREADABLE = """() => [...document.querySelectorAll(".rows")].flatMap((list) => {
    const found = list.scrollWidth > list.clientWidth ? [`the list of ${list.ariaLabel}`] : [];
    const texts = document.createTreeWalker(list, NodeFilter.SHOW_TEXT), range = new Range();
    while (texts.nextNode())
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/\\b\\w{2,20}\\b/g)) {
            range.setStart(texts.currentNode, index);
            range.setEnd(texts.currentNode, index + word.length);
            if (range.getClientRects().length > 1) found.push(word);
        }
    return found;
})"""


def program(name):
    if not (found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        assert os.environ.get("RESLEDGER_REQUIRE_BROWSER") != "1", f"{name} is not on the PATH"
        pytest.skip(f"{name} is not on the PATH")
    return found


@contextmanager
def chromium():
    """It trusts the key of CERTIFICATE."""
    key = x509.load_pem_x509_certificate(CERTIFICATE.cert_chain_pems[0].bytes()).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    trust = f"--ignore-certificate-errors-spki-list={base64.b64encode(digest.digest()).decode()}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=[trust])
        yield browser
        browser.close()


@contextmanager
def profile(browser):
    """A script error, a breach of the page's policy or a request to another site fails the test."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 800}), []
    context.set_default_timeout(PATIENCE)
    context.add_init_script(_KEEP_PLOTS)
    context.on("weberror", lambda thrown: faults.append(thrown.error.stack))
    context.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    context.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
    yield context
    context.close()
    assert faults == []


@contextmanager
def nginx(folder, upstream):
    """Serves `upstream` under /ledger/ over TLS, with nginx's defaults. Gives that address.

    While the file `maintenance` exists in the folder, it answers 503 itself.
    """
    port = lasting_port()
    CERTIFICATE.private_key_and_cert_chain_pem.write_to_path(folder / "proxy.pem")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate proxy.pem; ssl_certificate_key proxy.pem;
                if (-f {folder}/maintenance) {{ return 503; }}
                location /ledger/ {{ proxy_pass {upstream}/; }}
            }}
        }}""")
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as proxy:
        try:
            while proxy.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"https://127.0.0.1:{port}/ledger/"
        finally:
            proxy.kill()


def publish(log, *events):
    with BlockingProducer(log) as producer:
        producer.publish(*events)


def visit(page, url, address=""):
    """Opens a view, and waits until it has all of its answers."""
    page.goto(f"{url}/#/{address}")
    settle(page)


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("[aria-busy=true], .notice[role=status]")).to_have_count(0)


def listed(page, name):
    return page.get_by_role("region", name=name, exact=True).locator("tbody tr")


def cells(page, name):
    """The text of a list's rows."""
    return [
        [cell.strip() for cell in row.split("\t")] for row in listed(page, name).all_inner_texts()
    ]


def unreadable(page):
    return page.evaluate(_UNREADABLE)


def link(page, name):
    return page.locator("main").get_by_role("link", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def readout(page):
    return page.get_by_role("slider").get_attribute("aria-valuetext")


def saved(page, name):
    """The path of what a button downloads."""
    with page.expect_download() as download:
        button(page, name).first.click()
    return download.value.path()


def ink(page, panel, colour):
    """The (time, value) of each of a chart's pixels in that colour, and the size of a pixel."""
    points, *pixel = page.locator(".panel > div").nth(panel).evaluate(_INK, f"--{colour}")
    numbers = [float(one) for one in points.split(",") if one]
    return list(zip(numbers[::2], numbers[1::2])), pixel
