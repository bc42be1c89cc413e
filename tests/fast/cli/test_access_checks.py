"""What the commands say about keys before anything starts."""

import os

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cli.up import foreground
from serve_app.config.file import document_of
from serve_app.core.errors import ConfigError
from serve_app.gateway.api.app import create_app
from tests.support.local import serve_http, simulated_service

SECRET = "3f9a1c7e5b2d80461a2b"
SERVE = ["serve", "sim", "--engine", "simulated"]
EVERYWHERE = ["--host", "0.0.0.0"]


class WouldStart(Exception):
    pass


@pytest.fixture(autouse=True)
def nothing_listens(monkeypatch, tmp_path):
    def stop(config, http_options, gpus):
        raise WouldStart(config)

    monkeypatch.setattr(foreground, "prepare", stop)
    monkeypatch.setattr(foreground.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})


@pytest.fixture
def config(tmp_path):
    def write(live, **application):
        document = document_of({"model": "sim", "engine": "simulated"}, live, **application)
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document))
        return str(path)

    return write


def forebay(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def test_with_no_keys_it_listens_beyond_loopback_only_when_told_that_anyone_may_call(config):
    for command in (["up", config({})], SERVE):
        with pytest.raises(WouldStart):
            forebay(*command)
        with pytest.raises(ConfigError, match="No API key is set"):
            forebay(*command, *EVERYWHERE)
        with pytest.raises(WouldStart) as start:
            forebay(*command, *EVERYWHERE, "--allow-anonymous")
        assert start.value.args[0].live.http.allow_anonymous


@pytest.mark.parametrize(("flags", "status"), [([], 403), (["--allow-anonymous"], 200)])
async def test_a_server_that_others_can_reach_answers_without_a_key_only_by_the_flag(config, flags, status):
    with pytest.raises(WouldStart) as start:
        forebay("up", config({}), *flags)
    async with simulated_service() as service, serve_http(create_app(service)) as url:
        service.backend.configure(start.value.args[0].live)
        service.keys.exposed = True  # as a gateway does beyond loopback
        async with httpx.AsyncClient(base_url=url, verify=False) as http:
            for headers in ({}, {"host": "llm.example"}):
                reply = await http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
                assert reply.status_code == status


def test_keys_in_the_configs_own_variables_count(config):
    path = config({}, runtime_env={"env_vars": {"FOREBAY_API_KEYS": f"ann:{SECRET}"}})
    with pytest.raises(WouldStart):
        forebay("up", path, *EVERYWHERE)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["ann", SECRET], "short enough to be a name"), (["token-abc123", *EVERYWHERE], "could be guessed")],
)
def test_a_word_that_is_no_secret_is_refused_as_an_api_key(words, cause):
    with pytest.raises(ConfigError, match=cause):
        forebay(*SERVE, "--api-key", *words)


def test_check_names_an_entry_that_matches_no_key_and_the_key_that_it_shuts_out(config):
    os.environ["FOREBAY_API_KEYS"] = f"acme:{SECRET}"
    report = forebay("check", config({"shares": {"acmee": {"weight": 2}}}))
    assert "shares.acmee: no key has this name. Did you mean 'acme'?" in report
    assert "'acme' gets 403" in report and SECRET not in report
