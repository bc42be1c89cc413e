"""Schemathesis holds the server to its OpenAPI document."""

import re
import subprocess
import sys

from tests.support.api import in_background
from tests.support.local import simulated_service

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_generated_requests_cause_no_500_and_replies_match_the_document(tmp_path):
    model = {"context_tokens": 512, "slots": 256, "simulated": {"step_ms": 0, "reply_tokens": 4}}
    vectors = {"model": "vectors", "task": "embed", "simulated": {"step_ms": 0}}
    jobs = {"path": str(tmp_path / "jobs.db")}
    with in_background(lambda: simulated_service(model, None, [vectors], jobs=jobs), jobs=True) as url:
        options = f"--seed 1 --max-examples 25 --phases coverage,fuzzing --checks {CHECKS} --no-color"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options.split()]
        result = subprocess.run(
            [*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
        )

    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 500
