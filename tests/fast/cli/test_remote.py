"""The commands for a running server, against a real gateway on loopback."""

import csv
import io
import json
import socket
import time

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cli.remote import chat
from serve_app.cli.remote.output import parse_time
from serve_app.cli.remote.server import Server
from serve_app.config.file import document_of
from serve_app.core.errors import ForebayError
from tests.support.api import in_background
from tests.support.local import simulated_service

OPERATOR = "a-long-enough-operator-secret"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = {"simulated": {"step_ms": 0, "reply_tokens": 20}}
    others = [{"model": "vectors", "task": "embed"}, {"model": "second", **model}]
    jobs = {"path": str(tmp_path_factory.mktemp("store") / "jobs.db")}
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("FOREBAY_API_KEYS", f"operator:{OPERATOR}")
        with in_background(lambda: simulated_service(model, None, others, jobs=jobs), jobs=True) as url:
            yield url


@pytest.fixture
def forebay(url):
    def run(*arguments, key=OPERATOR, input=None):
        variables = {"FOREBAY_URL": url, "FOREBAY_API_KEY": key}
        result = CliRunner().invoke(app, arguments, env=variables, input=input, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def row_of(name, table):
    (line,) = (line for line in table.splitlines() if line.split()[:1] == [name])
    return line


def test_a_colleagues_key_runs_out_shows_in_the_usage_and_is_revoked(forebay):
    secret = forebay("keys", "create", "ann", "--tokens-per-day", "40", "--model", "second").strip()

    reply = forebay("chat", "Hello", "there", "--json", key=secret)
    with pytest.raises(ForebayError, match="budget"):
        forebay("chat", "Again", key=secret)

    assert reply["model"] == "second"
    assert "tokens_per_day 40 (0 left)" in row_of("ann", forebay("keys"))
    (used,) = forebay("usage", "--day", "today", "--key", "ann", "--json")["data"]
    assert (used["key"], used["model"], used["errors"]) == ("ann", "second", 1)
    assert used["input_tokens"] + used["output_tokens"] == reply["usage"]["total_tokens"]
    for until in ("tomorrow", "1h"):  # hours are not kept for as long
        assert (
            forebay("usage", "--since", "90d", "--until", until, "--json")["start_time"]
            < time.time() - 89 * 86400
        )
    assert forebay("usage", "--day", "yesterday").endswith("nothing was used.\n")
    with pytest.raises(ForebayError, match="operator"):
        forebay("status", key=secret)

    assert "tokens_per_day" not in forebay(
        "keys", "update", "ann", "--unset", "tokens-per-day", "--expires", "7d"
    )
    assert forebay("keys", "show", "ann", "--json")["expires_at"] == pytest.approx(
        time.time() + 7 * 86400, abs=600
    )
    assert forebay("chat", key=secret, input="From a pipe").strip()
    assert "revoked" in row_of("ann", forebay("keys", "revoke", "ann"))
    with pytest.raises(ForebayError, match="key"):
        forebay("chat", "Once more", key=secret)
    changes = forebay("keys", "changes", "ann")
    assert [line.split()[3] for line in changes.splitlines()[1:]] == ["revoke", "update", "create"]


def test_usage_puts_the_heaviest_user_first_and_keeps_names_harmless(forebay, url):
    secret = forebay("keys", "create", "app", "--json")["secret"]
    for user, prompt in (("light", "a"), ("\x1b[2J=heavy\nline", "a" * 500), ("=1+1", "aa")):
        body = {"prompt": prompt, "user": user}
        httpx.post(f"{url}/v1/completions", json=body, headers={"x-api-key": secret}).raise_for_status()

    table = forebay("usage", "--by", "user,hour", "--since", "2h", key=secret).splitlines()
    sheet = csv.DictReader(io.StringIO(forebay("usage", "--by", "user", "--csv", key=secret)))

    assert len(table) == 5 and "heavy line" in table[2] and "\x1b" not in table[2]
    assert {"light", "'=1+1"} < {row["user_id"] for row in sheet}


def test_status_and_events(forebay):
    assert "1 running" in row_of("vectors", forebay("status"))
    assert [model["name"] for model in forebay("status", "--json")["models"]] == ["sim", "vectors", "second"]
    assert isinstance(forebay("events", "--json"), list) and forebay("events", "--model", "sim")


def test_a_conversation_keeps_its_turns_but_no_refused_one(url, monkeypatch, capsys):
    lines = ["First", "x" * 5_000_000, "Second"]

    def typed(prompt):
        if not lines:
            raise EOFError
        return lines.pop(0)

    monkeypatch.setattr("builtins.input", typed)
    chat._converse(Server(f"{url}/v1/", OPERATOR), body := {"messages": []}, as_json=False)

    said = capsys.readouterr()
    assert [each["content"] for each in body["messages"][::2]] == ["First", "Second"]
    assert all(each["content"] in said.out for each in body["messages"][1::2])
    assert "maximum context length" in said.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("keys", "revoke"), "Name the key"),
        (("keys", "revoke", "operator"), "FOREBAY_API_KEYS"),
        (("keys", "show", "../status"), "No key|Nothing is served"),
        (("keys", "list", "--weight", "2"), "Only 'create' and 'update'"),
        (("keys", "update", "ann"), "Give a setting"),
        (("keys", "create", "bob", "--unset", "colour"), "colour"),
        (("keys", "create", "bob", "--expires", "soon"), "--expires: 'soon' is not a time"),
        (("usage", "--by", "modle"), "Did you mean 'model'"),
        (("usage", "--day", "today", "--since", "2d"), "Give --day"),
        (("events", "--model", "secnod"), "Did you mean 'second'"),
        (("chat", "Hi", "--model", "absent"), "absent"),
        (("status", "--api-key", "wrong"), "key"),
        (("status", "--url", "ftp://127.0.0.1"), "not an address"),
    ],
)
def test_a_mistake_names_its_cause(forebay, arguments, cause):
    with pytest.raises(ForebayError, match=cause):
        forebay(*arguments)


def test_no_key_and_no_server(forebay):
    with pytest.raises(ForebayError, match="Set FOREBAY_API_KEY"):
        forebay("status", key=None)
    with socket.socket() as unheard, pytest.raises(ForebayError, match=r"No answer from .*refused"):
        unheard.bind(("127.0.0.1", 0))
        forebay("status", "--url", f"127.0.0.1:{unheard.getsockname()[1]}")


def test_only_an_operator_may_apply_a_config(forebay, tmp_path):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document_of({"model": "m"}, {})))

    with pytest.raises(ForebayError, match="change the config"):
        forebay("apply", str(path), key=forebay("keys", "create", "carl").strip())
    with pytest.raises(ForebayError, match="without Ray"):
        forebay("apply", str(path))


@pytest.mark.parametrize("text", ["2027-03-01", "2027-03-01 00:00", "2027-03-01T02:00+02:00", "1803859200"])
def test_times_are_in_utc_unless_they_say(text):
    assert parse_time(text, "--since") == 1803859200
