"""The README's `curl`, run as it is written."""

import json
import re
import subprocess

from tests.support.programs import ROOT, need


def run_curl(url):
    """The text of the reply."""
    need("curl")
    command = re.search(r"^curl .*?(?=\n```)", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    output = subprocess.check_output(
        ["sh", "-c", command.replace("http://127.0.0.1:8000", url)], text=True, timeout=120
    )
    *events, last = [line.removeprefix("data: ") for line in output.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)
