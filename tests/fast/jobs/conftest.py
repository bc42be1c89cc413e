import pytest

from serve_app.config.jobs import JobSettings
from serve_app.gateway.accounts import keys
from serve_app.gateway.jobs import redis_store
from serve_app.gateway.jobs.stored import open_store
from tests.support.jobs import job_api
from tests.support.redis_server import RedisServer


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_server(shared_redis, monkeypatch):
    shared_redis.client.flushall()
    monkeypatch.setenv("FOREBAY_REDIS_URL", shared_redis.url)
    monkeypatch.setattr(redis_store, "ATTEND_EVERY_S", 0.02)
    monkeypatch.setattr(redis_store, "BACK_WITHIN_S", 0.05)
    return shared_redis


@pytest.fixture(params=["sqlite", "redis"])
async def connect(request, tmp_path):
    """Opens one more connection to the same store, as another gateway would."""
    if request.param == "redis":
        request.getfixturevalue("redis_server")
    opened = []

    async def connect():
        opened.append(await open_store(JobSettings(store=request.param, path=str(tmp_path / "jobs.db"))))
        return opened[-1]

    yield connect
    for store in opened:
        await store.close()


@pytest.fixture
async def store(connect):
    return await connect()


@pytest.fixture
async def sqlite(tmp_path):
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    yield store
    await store.close()


@pytest.fixture
def operator(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "boss:boss-secret")
    monkeypatch.setattr(keys, "READ_EVERY_S", 0.01)


@pytest.fixture
async def api(sqlite):
    async with job_api(sqlite) as api:
        yield api
