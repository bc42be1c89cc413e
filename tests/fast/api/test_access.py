"""Who gets in with no settings given, and what one key can learn of another."""

import secrets

import pytest

from serve_app.config.keys import check_keys
from serve_app.config.live import LiveSettings
from serve_app.core.errors import ConfigError
from serve_app.gateway.frontend.keys import REREAD_S, REVOKED_AFTER_S, UNSEEN_REVOKED_AFTER_S, Keyring
from tests.support.api import CHAT, COMPLETIONS, ROUTES, open_api, script

ANN, BOB = "3f9a1c7e5b2d80461a2b", "sk-Zk4pQ9rT2mXw7bLc"


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS_FILE", str(path := tmp_path / "keys"))
    return path


def key(secret):
    return {"authorization": f"Bearer {secret}"}


async def statuses(api, *words, path="/v1/models"):
    return [(await api.get(path, headers=key(word))).status_code for word in words]


@pytest.mark.parametrize(
    "text",
    [
        f"ann,{ANN}\nbob;{BOB}",
        f"name,key\nann, {ANN},\n,\nbob\t{BOB}",
        f'"Name","API Key"\n"ann","{ANN}"\n"bob","{BOB}"',
        f"name: secret\nann={ANN}\nbob = '{BOB}'",
        f'ann: "{ANN}", bob:{BOB}',
    ],
)
async def test_a_line_is_read_as_it_was_plainly_meant(keys_file, text):
    keys_file.write_text(text)
    async with open_api(live={"shares": {"ann": {}, "bob": {}}}) as api:
        assert await statuses(api, ANN, BOB) == [200, 200]
        assert set(await statuses(api, "ann", "bob", "name", "key", "secret", f'"{ANN}"')) == {401}


@pytest.mark.parametrize(
    "line",
    [
        "---", "=" * 30, "Keys", "API keys", "production_api_keys_2027", "ProductionApiKeys2027", "[keys]",
        "keys:", "Owner: ops", "Updated: 2027-01-02", "https://wiki.example/keys", "carol", "carol,dave",
        "Contact: security@example.com", "Title: production-api-keys", "2027-01-02T10:00:00Z",
        "carol.jones@example.com", f"carol {BOB}", f"{BOB},carol", f"carol,{BOB},admin", f"carol:{ANN}",
        f"7d44e1a0-93bc-4f1e-a2c7-5b8e0d3f6a19,{BOB}", f"carol;{BOB};admin", f"carol|{BOB}", f"|{BOB}|",
    ],
)  # fmt: skip
def test_anything_else_is_refused_by_its_line_number(keys_file, line):
    keys_file.write_text(f"ann:{ANN}\n{line}\n")
    with pytest.raises(ConfigError, match="Line 2 of the keys file") as refusal:
        check_keys(LiveSettings(), "127.0.0.1")
    assert ANN not in str(refusal.value) and BOB not in str(refusal.value)


@pytest.mark.parametrize(("variable", "stray"), [(f"ann,{ANN}", "ann"), ("name,key", "name"), ("---", "---")])
async def test_no_stray_word_in_the_variable_is_a_key(monkeypatch, variable, stray):
    monkeypatch.setenv("FOREBAY_API_KEYS", variable)
    async with open_api() as api:
        assert await statuses(api, stray) == [401]


def test_a_generated_secret_needs_no_name(keys_file):
    keys_file.write_text("\n".join(make(32) for make in [secrets.token_hex, secrets.token_urlsafe] * 50))
    assert len(check_keys(LiveSettings(), "0.0.0.0").names) == 100


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", None])
def test_beyond_loopback_a_server_needs_keys_that_cannot_be_guessed(monkeypatch, host):
    with pytest.raises(ConfigError, match="--allow-anonymous"):
        check_keys(LiveSettings(), host)
    check_keys(LiveSettings(http={"allow_anonymous": True}), host)
    for secret in ("token-abc123", "a" * 40):
        monkeypatch.setenv("FOREBAY_API_KEYS", secret)
        assert check_keys(LiveSettings(), "::1").names
        with pytest.raises(ConfigError, match="could be guessed"):
            check_keys(LiveSettings(), host)


async def test_a_server_beyond_loopback_does_not_open_when_its_keys_go(keys_file, monkeypatch):
    keys_file.write_text(f"ann:{ANN}\nbob:short")
    async with open_api() as api:
        api.service.keys.exposed = True
        assert await statuses(api, "short") == [401]
        monkeypatch.delenv("FOREBAY_API_KEYS_FILE")
        api.service.backend.configure(LiveSettings())
        assert await statuses(api, "any") == [403]


class Running:
    def __init__(self, path):
        self.path, self.now, live = path, 0.0, LiveSettings()
        self.ring = Keyring(lambda: live, lambda: self.now)

    def standings(self, text, after_s=REREAD_S):
        self.path.unlink() if text is None else self.path.write_text(text)
        self.now += after_s
        return [self.ring.standing(name) for name in ("ann", "bob", "new")]


def test_a_file_that_goes_bad_admits_nobody_new_and_gives_up_no_work(keys_file):
    server = Running(keys_file)
    assert server.standings(f"ann:{ANN}\nbob:{BOB}") == ["valid", "valid", "paused"]
    assert server.standings(f"Keys\nann:{ANN}\nnew:{ANN}x", 1000) == ["valid", "paused", "paused"]
    assert not server.ring.is_operator("ann")
    for text in (None, "", "ann"):
        assert server.standings(text, 1000) == server.standings("", 1000) == ["paused"] * 3


def test_a_key_is_revoked_once_it_stays_out_of_a_good_file(keys_file):
    server = Running(keys_file)
    server.standings(f"ann:{ANN}\nbob:{BOB}")
    assert server.standings(f"ann:{ANN}") == ["valid", "paused", "paused"]
    assert server.standings(f"ann:{ANN}", REVOKED_AFTER_S) == ["valid", "revoked", "paused"]
    assert server.standings(f"ann:{ANN}", UNSEEN_REVOKED_AFTER_S) == ["valid", "revoked", "revoked"]


async def test_a_key_that_shares_leaves_out_gets_the_default_entry_or_403(keys_file):
    keys_file.write_text(f"ann:{ANN}\nbob:{BOB}")
    async with open_api(live={"shares": {"anne": {"requests_per_minute": 1}, "bob": {}}}) as api:
        for route in ROUTES:
            refused = await route.post(api, headers=key(ANN))
            assert refused.status_code == 403 and "'ann', or an entry named 'default'" in route.error(refused)
    async with open_api(live={"shares": {"default": {"requests_per_minute": 1}}}) as api:
        replies = [await COMPLETIONS.post(api, headers=key(secret)) for secret in (ANN, ANN, BOB)]
        assert [reply.status_code for reply in replies] == [200, 429, 200]


@pytest.mark.parametrize(
    ("text", "shares", "expected"),
    [
        (f"ann:{ANN}\nann:{BOB}", {}, [200, 200]),
        (f"ann:{ANN}\nbob:{BOB}", {}, [403, 403]),
        (f"ann:{ANN}\noperator:{BOB}", {"default": {"role": "client"}}, [403, 200]),
        (f"ann:{ANN}\nbob:{BOB}", {"ann": {"role": "operator"}, "bob": {}}, [200, 403]),
        (f"bob:{BOB}", {"ann": {"role": "operator"}, "bob": {}}, [401, 403]),
    ],
)
async def test_only_a_lone_key_is_an_operator_without_being_named_one(keys_file, text, shares, expected):
    keys_file.write_text(text)
    async with open_api(live={"shares": shares}) as api:
        for path in ("/status", "/metrics", "/load"):
            assert await statuses(api, ANN, BOB, path=path) == expected


@pytest.mark.parametrize("group", [None, "team"])
async def test_keys_share_cached_prompts_and_grammars_only_in_a_group(keys_file, group):
    keys_file.write_text(f"ann:{ANN}\nbob:{BOB}")
    live = {"shares": {"default": {"cache_group": group}}} if group else None
    async with open_api(live=live) as api:
        replies = [await COMPLETIONS.post(api, "x" * 200, headers=key(each)) for each in (ANN, ANN, BOB)]
        cached = [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
        assert cached == [False, True, bool(group)]

        shaped = await COMPLETIONS.post(api, headers=key(ANN), structured_outputs={"regex": "yes"})
        assert COMPLETIONS.text(shaped, "") == "yes"
        shaped = await COMPLETIONS.post(api, headers=key(ANN), structured_outputs={"json": {"const": 7}})
        assert COMPLETIONS.text(shaped, "").strip() == "7"
        tool = {"type": "function", "function": {"name": "wave"}}
        forced = {"tools": [tool], "tool_choice": "required"}
        called = (await CHAT.post(api, tokens=200, headers=key(ANN), **forced)).json()
        assert called["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "wave"
        either = {"tools": [tool], "structured_outputs": {"regex": "yes"}}
        assert (await CHAT.post(api, tokens=200, headers=key(ANN), **either)).status_code == 200
        requests = script(api, "yes")
        for secret in (ANN, BOB):
            await COMPLETIONS.post(api, headers=key(secret), structured_outputs={"regex": "yes"})
        assert (requests[0].grammar == requests[1].grammar) == bool(group)


async def test_with_no_keys_nothing_is_salted():
    async with open_api() as api:
        requests = script(api, "a")
        await COMPLETIONS.post(api)
    assert requests[0].cache_salt is None


async def test_no_reply_names_a_model_that_is_hidden_from_the_key(keys_file, monkeypatch):
    keys_file.write_text(f"ann:{ANN}\noperator:{BOB}")
    more = [{"model": "open"}, {"model": "vectors", "task": "embed"}]
    shares = {"ann": {"models": ["open", "vectors"]}, "default": None}
    async with open_api({"name": "hidden", "aliases": ["gpt-*"]}, {"shares": shares}, more) as api:
        status = api.service.backend.status()
        status.models[0].problem = "Its weights did not load."
        monkeypatch.setattr(api.service.backend, "status", lambda: status)
        replies = [await api.get("/health"), await api.get("/ping", headers=key(ANN))]
        assert [reply.status_code for reply in replies] == [503, 503]
        assert "weights" in (await api.get("/health", headers=key(BOB))).text
        api.headers.update(key(ANN))
        for model in ("unknown", "gpt-4", "vectors", None):
            replies += [await route.post(api, model=model) for route in ROUTES]
            replies.append(await api.post("/v1/embeddings", json={"model": model, "input": "a"}))
            replies.append(await api.get(f"/v1/models/{model}"))
        replies.append(await api.get("/openapi.json"))
    for reply in replies:
        assert "'hidden'" not in reply.text and ": hidden" not in reply.text and "hidden:" not in reply.text


async def test_with_no_keys_only_this_machines_names_are_answered(monkeypatch):
    async def status(api, host):
        return (await api.get("/v1/models", headers={"host": host})).status_code

    async with open_api(live={"http": {"allowed_hosts": ["*.proxy.example"]}}) as api:
        for host in ("localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "llm.proxy.example:8443"):
            assert await status(api, host) == 200, host
        for host in ("page.example:8000", "localhost.page.example", "127.0.0.1.page.example"):
            assert await status(api, host) == 403, host
    async with open_api(live={"http": {"allow_anonymous": True}}) as api:
        assert await status(api, "page.example") == 200
    monkeypatch.setenv("FOREBAY_API_KEYS", ANN)
    async with open_api() as api:
        api.headers.update(key(ANN))
        assert await status(api, "page.example") == 200
