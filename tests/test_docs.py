"""The manual's examples, run as a reader would run them."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"^\$ (.*)\n((?:[^$].*\n|\n)*)(?:\$ echo \$\?\n(\d+)\n)?", re.M)


def examples(page):
    return re.findall(r"^```(console|python)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_examples(page, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "text": True, "env": {**os.environ, "PATH": path}}
    for kind, text in examples(page):
        if kind == "python":
            subprocess.run([sys.executable, "-c", text], check=True, **options)
        for command, shown, status in COMMAND.findall(text):
            merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            done = subprocess.run(command, shell=True, **merged, **options)
            printed = re.sub(r" +$", "", done.stdout, flags=re.M)
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
            assert done.returncode == int(status or 0), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
