"""A gateway's Unix socket beside its port."""

import asyncio
import socket
import tempfile

import httpx
import uvicorn

from serve_app.cluster.launch.gateway_sockets import add_socket


async def tell_scheme(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": scope["scheme"].encode()})


async def test_the_socket_replaces_a_stale_one_answers_as_the_port_does_and_closes_with_it():
    server = uvicorn.Server(uvicorn.Config(tell_scheme, lifespan="off", log_config=None))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.create_server(("127.0.0.1", 0)) as port:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(path := f"{folder}/gateway.sock")
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        add_socket(server, path)
        serving = asyncio.create_task(server.serve([port]))

        for uds in (path, None):
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=uds)) as client:
                assert (await client.get(url)).text == "http"
                assert (await client.get(url, headers={"X-Forwarded-Proto": "https"})).text == "https"

        server.should_exit = True
        await serving
        with socket.socket(socket.AF_UNIX) as late:
            assert late.connect_ex(path) != 0
