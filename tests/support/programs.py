"""Outside programs that tests drive."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(program):
    path = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"])
    if found := shutil.which(program, path=path):
        return found
    if os.environ.get("CI"):
        pytest.fail(f"{program} is not installed")
    pytest.skip(f"{program} is not installed")
