"""Keys, origins, the request count and the routes for operators."""

import re

import httpx
import pytest

from serve_app.config.keys import read_sources
from serve_app.config.live import LiveSettings
from serve_app.core.errors import Unauthorized
from serve_app.gateway.frontend.keys import REREAD_S, Keyring
from tests.support.api import COMPLETIONS, ROUTES, counted, open_api


class KeysFile:
    def __init__(self, path):
        self.path, self.now = path, 0.0
        live = LiveSettings(http={"keys_file": str(path)})
        self.ring = Keyring(lambda: live, lambda: self.now)

    def names(self, *secrets):
        self.now += REREAD_S
        return [self._name(secret) for secret in secrets]

    def _name(self, secret):
        try:
            return self.ring.identify(secret.encode())
        except Unauthorized:
            return None


@pytest.fixture
def keys(tmp_path):
    return KeysFile(tmp_path / "keys")


def test_keys_rotate_without_a_restart(keys):
    keys.path.write_text("alice:old\n")
    assert keys.names("old", "new") == ["alice", None]
    keys.path.write_text("alice:old\nalice:new\n")
    assert keys.names("old", "new") == ["alice", "alice"]
    keys.path.write_text("alice:new\n")
    assert keys.names("old", "new") == [None, "alice"]


@pytest.mark.parametrize(
    "content", [None, b"", b"# nobody\n", b"alice:\n", b":\n", b"alice:caf\xe9"], ids=str
)
def test_a_file_that_grants_nothing_closes_the_server(keys, content, caplog):
    keys.path.write_text("alice:secret")
    assert keys.names("secret") == ["alice"]
    keys.path.unlink() if content is None else keys.path.write_bytes(content)
    assert keys.names("secret", "", "Bearer ", "alice:", "alice") == [None] * 5
    assert "refused" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_people_save_it(keys, encoding):
    keys.path.write_text("alice: a#1  # since May\r\n\r\n# bob:b\r\n carol:c:2 \r\n", encoding, newline="")
    assert keys.names("Bearer a#1", "b", "bearer  c:2", "a") == ["alice", None, "carol", None]


def test_the_variable_adds_to_the_file_and_bare_secrets_keep_their_names(keys, monkeypatch):
    one, two = "3f9a1c7e5b2d8046", "Zk4pQ9rT2mXw7bLc"
    keys.path.write_text("alice:a\n")
    monkeypatch.setenv("FOREBAY_API_KEYS", f"{one}, bob:b,{two}")
    alice, bob, first, second = keys.names("a", "b", one, two)
    assert (alice, bob) == ("alice", "bob") and first != second and re.fullmatch("key-[0-9a-f]{8}", first)
    monkeypatch.setenv("FOREBAY_API_KEYS", two)
    assert keys.names(one, two) == [None, second]


def test_keys_are_configured_once_a_source_is_named(monkeypatch):
    assert not read_sources(LiveSettings()).required
    assert read_sources(LiveSettings(http={"keys_file": "absent"})).required
    monkeypatch.setenv("FOREBAY_API_KEYS_FILE", "absent")
    assert read_sources(LiveSettings()).required


async def test_with_keys_on_every_route_is_closed_but_a_short_list(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:secret")
    async with open_api() as api:
        api.app.get("/added-later")(lambda: "open")
        reachable = set()
        for route in api.app.routes:
            for method in getattr(route, "methods", ["GET"]):
                if (await api.request(method, re.sub(r"\{.*?\}", "x", route.path))).status_code != 401:
                    reachable.add((method.replace("HEAD", "GET"), route.path.partition("/ui/")[0] or "/ui"))
        assert reachable == {("GET", "/"), ("GET", "/health"), ("GET", "/ping"), ("GET", "/ui")}

        for route in ROUTES:
            refused = await route.post(api, headers={"authorization": "Bearer wrong"})
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
            assert route.error(refused) == "The API key is not valid."
            assert route.text(await route.post(api, headers={"authorization": "secret"}), "Hi")
        metrics = (await api.get("/metrics", headers={"authorization": "Bearer secret"})).text
    assert 'key="alice"' in metrics and 'key="anonymous"' not in metrics and "secret" not in metrics


async def test_other_sites_are_refused_unless_allowed(monkeypatch):
    async with open_api(live={"http": {"allowed_origins": ["https://Chat.example/"]}}) as api:
        for route in ROUTES:
            refused = await route.post(api, headers={"origin": "https://other.example"})
            assert refused.status_code == 403 and "allowed_origins" in route.error(refused)
        for headers, status in [
            ({"origin": "null"}, 403),
            ({"origin": "http://forebay:81"}, 403),
            ({"origin": "http://forebay", "sec-fetch-site": "cross-site"}, 403),
            ({"origin": "http://forebay"}, 200),
            ({"origin": "https://public.example", "sec-fetch-site": "same-origin"}, 200),
            ({"origin": "http://public.example", "x-forwarded-host": "public.example"}, 200),
        ]:
            response = await COMPLETIONS.post(api, headers=headers)
            assert response.status_code == status and "access-control-allow-origin" not in response.headers


async def test_an_allowed_site_gets_cors_and_still_needs_a_key(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "secret")
    site = {"origin": "https://chat.example"}
    async with open_api(live={"http": {"allowed_origins": ["https://Chat.example/"]}}) as api:
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        replies = [
            await api.options(COMPLETIONS.path, headers=site | asked),
            await COMPLETIONS.post(api, headers=site),
            await COMPLETIONS.post(api, headers=site | {"authorization": "secret"}, stream=True),
        ]
    assert [reply.status_code for reply in replies] == [204, 401, 200]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {site["origin"]}
    assert replies[0].headers["access-control-allow-headers"] == "authorization"


@pytest.mark.parametrize(
    ("root", "base"),
    [("/llm", "/llm"), ("/llm", "/llm/llm"), ("/v1", "/v1")],
    ids=["taken off", "left on", "v1"],
)
async def test_the_app_works_under_a_prefix(monkeypatch, root, base):
    monkeypatch.setenv("FOREBAY_API_KEYS", "secret")
    async with open_api() as api:
        transport = httpx.ASGITransport(api.app, root_path=root)
        async with httpx.AsyncClient(transport=transport, base_url=f"http://forebay{base}") as mounted:
            assert (await mounted.get("/health")).status_code == 200
            assert (await mounted.get("/status")).status_code == 401
            page = await mounted.get("/", headers={"accept": "text/html"})
            assert page.headers["location"] == f"{root}/ui"
            assert (await COMPLETIONS.post(mounted)).json()["error"]["code"] == "invalid_api_key"
            assert (await COMPLETIONS.post(mounted, headers={"authorization": "secret"})).status_code == 200


async def test_requests_are_counted_under_labels_that_no_client_chooses():
    async with open_api() as api:
        await COMPLETIONS.post(api)
        await COMPLETIONS.post(api, n=512)
        await COMPLETIONS.post(api, model="chosen")
        assert (await api.get("/v1/models/chosen")).status_code == 404
        assert "/openapi.json" in (await api.get("/chosen")).json()["error"]
        wrong_method = await api.get(COMPLETIONS.path)
        assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
        await api.get("/health")
        metrics = (await api.get("/metrics")).text

    assert counted(api) == 6 and "chosen" not in metrics
    assert counted(api, model="sim", route="/v1/completions", outcome="ok") == 1
    assert counted(api, model="sim", route="/v1/completions", outcome="invalid_request") == 1
    assert counted(api, route="other", outcome="not_found") == 1


async def test_health_is_empty_until_a_model_has_a_problem(monkeypatch):
    async with open_api() as api:
        healthy = await api.get("/health")
        assert (healthy.status_code, healthy.content) == (200, b"")
        assert (await api.get("/status")).json()["models"][0]["replicas"][0]["state"] == "running"

        status = api.service.backend.status()
        status.models[0].problem = "The weights did not load."
        monkeypatch.setattr(api.service.backend, "status", lambda: status)
        sick = await api.get("/health")
    assert (sick.status_code, sick.json()) == (503, {"error": "sim: The weights did not load."})
