"""The printed config, as the chart's pods would run it."""

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.config.jobs import JobSettings


def printed(*flags):
    words = ["serve", "sim", "--engine", "simulated", "--print-config", *flags]
    return yaml.safe_load(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def test_it_leaves_the_address_and_the_proxies_to_the_cluster_unless_asked():
    assert printed().keys() == {"http_options", "applications"}
    assert printed()["http_options"] == {"port": 8000}
    assert printed("--host", "127.0.0.1")["http_options"]["host"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("given", "store"), [({}, "redis"), ({"store": None}, "redis"), ({"store": False}, "off")]
)
def test_a_config_that_names_no_store_takes_the_clusters(monkeypatch, given, store):
    monkeypatch.setenv("FOREBAY_STORE", "redis")

    assert JobSettings(**given).store == store
