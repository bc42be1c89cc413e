"""Forebay installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.readme import run_curl
from tests.support.real_models import SMOL
from tests.support.server import forebay_up

UV = Path(sys.executable).with_name("uv")
INSTALLERS_NOTE = re.compile(r"dist-info/(direct_url|uv_\w+)\.json,")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([UV, "venv", "--python", sys.executable, "venv"], cwd=folder, check=True)
    return folder


def install(home, address):
    """Returns the installed files, with their hashes."""
    command = [UV, "pip", "install", "--python", "venv", "--reinstall-package", "forebay"]
    command += [f"--find-links={folder}" for folder in os.environ.get("PIP_FIND_LINKS", "").split()]
    command += ["--constraint", ROOT / "constraints.txt", f"forebay[transformers] @ {address}"]
    command += [f"torch=={version('torch').partition('+')[0]}"]  # it is at hand, and another is gigabytes
    subprocess.run(command, cwd=home, check=True)
    (record,) = home.glob("venv/lib/*/site-packages/forebay-*.dist-info/RECORD")
    return {line for line in record.read_text().splitlines() if not INSTALLERS_NOTE.search(line)}


def lend_bytecode(home):
    """Compiling torch and Ray again takes longer than the start. Python ignores a file that does not fit."""
    (site,), own = home.glob("venv/lib/*/site-packages"), Path(sysconfig.get_path("purelib"))
    for folder in own.rglob("__pycache__"):
        if (target := site / folder.relative_to(own)).parent.is_dir() and not target.exists():
            shutil.copytree(folder, target)


@pytest.fixture(scope="module")
def served():
    """The installations that have passed. One with the very same files needs no start of its own."""
    return []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_forebay_answers_the_readmes_curl(home, served, source):
    if source == "wheel":
        subprocess.run([UV, "build", "--wheel", "--out-dir", home], cwd=ROOT, check=True)
    files = install(home, next(home.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}")

    assert any(line.startswith("serve_app/__init__.py,sha256=") for line in files)
    if files not in served:
        lend_bytecode(home)
        env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": ""}
        command = [home / "venv/bin/forebay"]
        with forebay_up(None, "--model", SMOL, command=command, cwd=home, env=env) as server:
            assert "Paris" in run_curl(server.url)
            assert "<html" in server.http.get("/ui").text
        served.append(files)
