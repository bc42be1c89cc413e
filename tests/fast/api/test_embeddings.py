import base64
import json
import math
import struct

import numpy as np
import pytest

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.openai.embeddings import packed
from tests.support.api import HI, open_api

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXTS = ["ab", "cde"]


def post(api, **fields):
    return api.post("/v1/embeddings", json=fields)


async def vectors(api, **fields):
    return [entry["embedding"] for entry in (await post(api, **fields)).json()["data"]]


async def test_base64_is_little_endian_float32(api):
    floats = (await post(api, input=TEXTS)).json()
    (encoded,) = await vectors(api, input=list(b"cde"), encoding_format="base64")

    raw = base64.b64decode(encoded)
    assert struct.unpack(f"<{len(raw) // 4}f", raw) == pytest.approx(floats["data"][1]["embedding"], abs=1e-6)
    assert (floats["model"], floats["usage"]) == ("vectors", {"prompt_tokens": 5, "total_tokens": 5})


@pytest.mark.parametrize(
    ("kind", "big_endian"),
    [
        ("float32", "3fc00000 c0000000"),
        ("float16", "3e00 c000"),
        ("bfloat16", "3fc0 c000"),
        ("fp8_e4m3", "3c c0"),
        ("fp8_e5m2", "3e c0"),
    ],
)
async def test_each_number_type_has_its_own_bits(kind, big_endian):
    numbers = [bytes.fromhex(number) for number in big_endian.split()]

    assert packed([[1.5, -2]], kind, "big") == [b"".join(numbers)]
    assert packed([[1.5, -2]], kind, "little") == [b"".join(number[::-1] for number in numbers)]


@pytest.mark.parametrize("kind", ["float16", "fp8_e4m3", "fp8_e5m2"])
async def test_a_number_that_its_type_cannot_hold_is_refused(kind):
    with pytest.raises(InvalidRequest, match=f"too large for {kind}"):
        packed([[0, 1e6]], kind, "little")


async def test_a_binary_reply_is_described_by_its_header(api):
    expected = await vectors(api, input=TEXTS)
    form = {"input": TEXTS, "embed_dtype": "float16", "endianness": "big"}

    described = await post(api, **form, encoding_format="bytes")
    bare = await post(api, **form, encoding_format="bytes_only")

    metadata = json.loads(described.headers["metadata"])
    for entry, vector in zip(metadata["data"], expected, strict=True):
        given = np.frombuffer(described.content[entry["start"] : entry["end"]], ">f2").reshape(entry["shape"])
        assert given == pytest.approx(vector, abs=1e-3)
    assert metadata["usage"]["prompt_tokens"] == 5
    assert bare.content == described.content and "metadata" not in bare.headers


async def test_use_activation_scales_to_length_one(api):
    (own,) = await vectors(api, input="abc")
    (scaled,) = await vectors(api, input="abc", use_activation=True)

    assert scaled == pytest.approx([value / math.hypot(*own) for value in own]) and scaled != own


@pytest.mark.parametrize(("opens", "text"), [(None, "user: Ho;"), (True, "user: Ho;>")])
async def test_messages_are_embedded_as_the_template_writes_them(opens, text):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    template += "{{ '>' * add_generation_prompt }}"
    async with open_api({"task": "embed", "chat_template": template}) as api:
        given = await post(api, messages=[{"role": "user", "content": "Ho"}], add_generation_prompt=opens)

        assert given.json() == (await post(api, input=text, add_special_tokens=False)).json()


async def test_a_broken_template_does_not_keep_texts_from_being_embedded(caplog):
    async with open_api({"task": "embed", "chat_template": "{% if %}"}) as api:
        assert (await post(api, input="a")).status_code == 200
        assert (await post(api, messages=HI)).status_code == 400
    assert "cannot embed messages" in caplog.text


async def test_fields_without_effect_are_named(api):
    response = await post(api, input="a", embed_dtype="float16", add_generation_prompt=True)

    assert response.headers["x-forebay-ignored"] == "add_generation_prompt, embed_dtype"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "'input'"),
        ({"input": None}, "'input' is required"),
        ({"input": [-1]}, "'input'"),
        ({"dimensions": 3}, "'dimensions'"),
        ({"model": "sim"}, "not embeddings"),
        ({"padding": "max_length"}, "'padding'"),
        ({"messages": HI}, "either"),
        ({"input": None, "messages": []}, "messages"),
        ({"input": None, "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"input": ["a"] * 129, "encoding_format": "bytes"}, "bytes_only"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_what_cannot_be_given_is_refused(api, fields, cause):
    response = await post(api, **{"input": "a", **fields})

    assert response.status_code == 400 and cause in response.json()["error"]["message"]


async def test_a_name_in_embedded_messages_is_named_as_ignored():
    async with open_api({"task": "embed"}) as api:
        messages = [{"role": "user", "content": "Hi", "name": "ann"}]
        reply = await api.post("/v1/embeddings", json={"messages": messages})
    assert (reply.status_code, reply.headers["x-forebay-ignored"]) == (200, "messages.name")
