import asyncio

import pytest
import pytest_asyncio

from serve_app.config.model import ModelSettings
from serve_app.core.errors import GenerationFailed
from serve_app.core.simulated import EOS_ID, TOKEN_BYTES
from serve_app.engines import create_engine
from tests.support.engine_contract import EngineContract, Subject, assert_death_reaches_everyone


@pytest_asyncio.fixture(loop_scope="module")
async def subject():
    engine = create_engine(
        ModelSettings(model="sim", engine="simulated", prefill_tokens=64, simulated={"step_ms": 0})
    )
    yield Subject(
        engine,
        await engine.start(),
        encode=lambda text: list(text.encode()),
        decode=lambda ids: b"".join(TOKEN_BYTES[id] for id in ids).decode(),
        eos_id=EOS_ID,
    )
    await engine.close()


class TestSimulated(EngineContract):
    pass


@pytest.mark.asyncio(loop_scope="module")
async def test_closing_ends_every_stream(subject):
    await assert_death_reaches_everyone(subject, subject.engine.close)


@pytest.mark.asyncio(loop_scope="module")
async def test_a_request_that_leaves_no_token_fails_alone(subject):
    impossible = subject.request(allowed_token_ids=[EOS_ID], min_tokens=3)

    async with asyncio.timeout(10):
        failure, ids = await asyncio.gather(
            subject.ids(impossible), subject.ids(subject.request()), return_exceptions=True
        )

    assert isinstance(failure, GenerationFailed) and len(ids) == 6
