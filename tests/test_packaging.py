import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from urllib.request import urlopen

import pytest

from support import ROOT, SCENARIOS, ask, run

FOLDERS = "api", "cli", "infra", "projections", "schemas", "streams"
TOP_FILES = "pyproject.toml", "setup.py", "README.md"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the present sources, with a wheel built from it in dist/."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in TOP_FILES:
        shutil.copy(ROOT / name, folder)
    for package in FOLDERS:
        shutil.copytree(
            ROOT / package, folder / package, ignore=lambda *_: ["__pycache__", "deploy"]
        )
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=folder, check=True)
    return folder


def test_a_wheel_holds_every_module_and_data_file(checkout):
    files = (
        file for package in FOLDERS for file in (checkout / package).rglob("*") if file.is_file()
    )
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if re.match(r"resledger/.*(?<!\.so)$", name)}
    assert packed == {f"resledger/{file.relative_to(checkout)}" for file in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere_the_demo_and_a_kafka_worker_run(
    checkout, origin, tmp_path, kafka_log, workers
):
    source = next(checkout.glob("dist/*.whl"))
    if origin == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (
            ["init"],
            ["add", *TOP_FILES, *FOLDERS],
            ["commit", "-m", "all"],
        ):
            subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)
        source = f"git+{checkout.as_uri()}"
    venv.create(tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install"]
    install = [*pip, "-q", "--no-compile", "-c", ROOT / "constraints.txt", source]
    subprocess.run(install, check=True, env={**os.environ, "CC": "no-such-compiler"})
    installed = [tmp_path / "venv/bin/resledger"]
    demo = subprocess.run(
        [*installed, "demo"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "tick-while-frozen" in demo.stdout
    run("publish", "--from", SCENARIOS[0], "--to", kafka_log)
    worker = workers.start(kafka_log, program=installed, cwd=tmp_path)
    url = worker.url
    assert ("plain Python" in worker.output) == (origin == "git")  # Only that lacked a compiler.
    assert ask("pools", url) == ask("pools", SCENARIOS[0])
    assert b"uPlot" in urlopen(url + "/page/vendor/uPlot.iife.min.js").read()
