import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.programs import ROOT, need


def test_haproxy_ends_the_stream_of_a_gateway_that_has_vanished_and_not_of_a_silent_one():
    isolated = [need("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    command = [*isolated, sys.executable, "-m", "tests.support.vanishing_gateway"]

    with TemporaryDirectory(dir="/tmp") as folder:  # a socket needs a short path
        printed = subprocess.check_output([*command, folder, Path("/proc/self/ns/net").readlink()], cwd=ROOT)

    assert json.loads(printed) == {"got_token": True, "ended": True}
