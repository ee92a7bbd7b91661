import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT

# What each package may import, besides itself.
LAYERS = {
    "schemas": set(),
    "infra": set(),
    "projections": {"schemas"},
    "streams": {"schemas", "projections"},
    "api": {"schemas", "projections", "streams"},
    "cli": {"schemas", "projections", "streams", "api", "infra"},
}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    text = "".join(file.read_text() for file in (ROOT / package).rglob("*.py"))
    assert set(re.findall(r"(?:from|import) resledger\.(\w+)", text)) <= {package, *LAYERS[package]}


def test_a_wheel_holds_every_module_and_data_file(tmp_path):
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    for package in LAYERS:
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=lambda *_: ["__pycache__", "deploy"]
        )
    sources = {
        f"resledger/{file.relative_to(tmp_path)}"
        for package in LAYERS
        for file in (tmp_path / package).rglob("*")
        if file.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("resledger/")} == sources
