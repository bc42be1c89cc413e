"""Forebay installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.readme import run_curl
from tests.support.real_models import SMOL
from tests.support.server import forebay_up

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([UV, "venv", "--python", sys.executable, "venv"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_forebay_answers_the_readmes_curl(home, source):
    if source == "wheel":
        subprocess.run([UV, "build", "--wheel", "--out-dir", home], cwd=ROOT, check=True)
    address = next(home.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    install = [UV, "pip", "install", "--python", "venv", "--reinstall-package", "forebay"]
    install += ["--constraint", ROOT / "constraints.txt", f"forebay[transformers] @ {address}"]
    subprocess.run(install, cwd=home, check=True)

    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": ""}
    with forebay_up(None, "--model", SMOL, command=[home / "venv/bin/forebay"], cwd=home, env=env) as server:
        assert "Paris" in run_curl(server.url)
        assert "<html" in server.http.get("/ui").text
