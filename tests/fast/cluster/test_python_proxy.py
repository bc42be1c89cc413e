"""The limits on connections, on the uvicorn that Ray's Python proxy runs."""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, suppress

import pytest
import trustme
import uvicorn

from serve_app.cluster.hooks.python_proxy import limited_server
from serve_app.cluster.launch.connections import ConnectionLimits

REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
HALF_A_HELLO = b"\x16\x03\x01"


@pytest.fixture
async def connect():
    """Takes the limits, and gives a function that opens a connection, and the event that lets replies end."""
    finish = asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"4")]})
        await finish.wait()
        await send({"type": "http.response.body", "body": b"done"})

    async with AsyncExitStack() as exits:

        async def serve(limits, **options):
            config = uvicorn.Config(app, lifespan="off", log_config=None, **options)
            config.load()
            server, listener = limited_server(limits)(config), socket.create_server(("127.0.0.1", 0))
            server.lifespan = config.lifespan_class(config)
            await server.startup([listener])
            exits.push_async_callback(server.shutdown, [listener])

            async def open_with(data, **tls):
                client = socket.create_connection(listener.getsockname())
                if not tls:
                    client.sendall(data)  # before the server's loop runs, so that no time-out can come first
                reader, writer = await asyncio.open_connection(sock=client, **tls)
                if tls:
                    writer.write(data)
                exits.callback(lambda: writer.transport.abort())  # a writer closes when it is collected
                return reader, writer

            return open_with, finish

        yield serve


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The server's options, and a client's."""
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(path)
    authority.configure_trust(trust := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return {"ssl_certfile": path}, {"ssl": trust, "server_hostname": "localhost"}


async def is_closed(reader):
    with suppress(ConnectionResetError):
        return await asyncio.wait_for(reader.read(), 30) == b""
    return True


async def test_silent_and_half_sent_requests_time_out_and_a_slow_reply_does_not(connect):
    open_with, finish = await connect(ConnectionLimits(100, 0.2))
    working, writer = await open_with(REQUEST)
    await working.readuntil(b"\r\n\r\n")
    waiting = [(await open_with(data))[0] for data in (b"", REQUEST[:-2])]

    assert [await reader.read() for reader in waiting] == [b"", b""]
    finish.set()
    assert await working.readexactly(4) == b"done"
    writer.write(REQUEST[:-2])
    assert await working.read() == b""


async def test_at_the_cap_the_longest_idle_connection_makes_way(connect):
    open_with, finish = await connect(ConnectionLimits(2, 3600))
    working, _ = await open_with(REQUEST)
    await working.readuntil(b"\r\n\r\n")
    silent, _ = await open_with(b"")
    newcomer, _ = await open_with(REQUEST)

    assert await silent.read() == b""
    finish.set()
    assert [(await each.readuntil(b"done"))[-4:] for each in (working, newcomer)] == [b"done"] * 2


async def test_unfinished_tls_handshakes_count_towards_the_cap(connect, tls):
    open_with, finish = await connect(ConnectionLimits(3, 3600), **tls[0])
    working, _ = await open_with(REQUEST, **tls[1])
    await working.readuntil(b"\r\n\r\n")
    unfinished = [(await open_with(data))[0] for data in (b"", HALF_A_HELLO) * 3]
    newcomer, _ = await open_with(REQUEST, **tls[1])

    assert all([await is_closed(reader) for reader in unfinished[:5]])
    finish.set()
    assert [(await each.readuntil(b"done"))[-4:] for each in (working, newcomer)] == [b"done"] * 2


async def test_an_unfinished_tls_handshake_times_out_as_missing_headers_do(connect, tls):
    open_with, _ = await connect(ConnectionLimits(100, 0.1), **tls[0])
    assert await is_closed((await open_with(HALF_A_HELLO))[0])
