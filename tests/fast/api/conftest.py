import pytest
import pytest_asyncio

from serve_app.config.keys import FILE_VARIABLE, KEYS_VARIABLE
from tests.support.api import open_api


@pytest.fixture(autouse=True)
def _keys_off(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    monkeypatch.delenv(FILE_VARIABLE, raising=False)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    """One server for a whole module, so each test also shows that those before it broke nothing."""
    async with open_api(more_models=[{"model": "vectors", "task": "embed"}]) as client:
        yield client
