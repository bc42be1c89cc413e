"""The hooks into Ray's, uvicorn's and FastAPI's internals fit, and say so when they do not."""

import asyncio
import socket
import tempfile

import httpx
import pytest
import uvicorn

from serve_app.cluster.hooks import chunks, fit, haproxy, ingress, plain_routes, python_proxy, ray_start
from serve_app.core import hooks
from serve_app.core.errors import ConfigError, StartFailed

NEEDS = {
    **fit.REQUIRED,
    **haproxy.REQUIRED,
    **ray_start.REQUIRED,
    "bounded_bodies": ingress.BODY_NEEDS,
    "chunk_writer": chunks.NEEDS,
    "plain_routes": plain_routes.NEEDS,
    "connection limits": python_proxy.NEEDS,
    "direct_ingress": ingress.INGRESS_NEEDS,
    "lean_ray": ray_start.LEAN_NEEDS,
}


@pytest.fixture
def lost(monkeypatch):
    monkeypatch.delenv(hooks.SWITCH, raising=False)
    monkeypatch.setattr(hooks, "_lost", {})
    return lambda: {hook.name: hook.reason for hook in hooks.lost_hooks()}


@pytest.mark.parametrize("hook", NEEDS)
def test_each_hook_fits(hook):
    assert fit.misfit(*NEEDS[hook]) is None


def test_the_gateways_sockets_fit():
    assert haproxy.sockets_misfit() is None


def test_a_hook_for_speed_that_does_not_fit_steps_aside_and_is_named(monkeypatch, lost):
    from ray.serve._private import direct_ingress_http_util, replica

    monkeypatch.delattr(replica.ReplicaMetricsManager, "record_request_metrics")
    monkeypatch.delattr(direct_ingress_http_util, "ASGIDIReceiveProxy")
    serves_own_way = replica.Replica._direct_ingress_asgi
    ingress.hook_ingress()
    assert replica.Replica._direct_ingress_asgi is serves_own_way
    assert "ReplicaMetricsManager.record_request_metrics" in lost()["direct_ingress"]
    assert "direct_ingress" in lost()["chunk_writer"]
    assert "ASGIDIReceiveProxy" in lost()["bounded_bodies"]


def test_a_hook_that_forebay_needs_refuses_the_start_by_name(monkeypatch):
    monkeypatch.delattr("ray.serve._private.controller.ServeController.apply_config")
    with pytest.raises(StartFailed, match=r"for rollouts, and ray \S+ has no .*apply_config"):
        fit.require_fit(fit.REQUIRED)


def test_one_setting_turns_off_every_hook_for_speed(monkeypatch, lost):
    monkeypatch.setenv(hooks.SWITCH, "all")
    assert not any(hooks.use_speed_hook(name, "It is slower.") for name in hooks.SPEED_HOOKS)
    assert lost() == dict.fromkeys(hooks.SPEED_HOOKS, f"{hooks.SWITCH} turns it off.")
    monkeypatch.setenv(hooks.SWITCH, "direct_ingres")
    with pytest.raises(ConfigError, match="'direct_ingres', which is no hook"):
        hooks.disabled_speed_hooks()


async def tell_scheme(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": scope["scheme"].encode()})


async def test_the_socket_replaces_a_stale_one_answers_as_the_port_does_and_closes_with_it():
    server = uvicorn.Server(uvicorn.Config(tell_scheme, lifespan="off", log_config=None))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.create_server(("127.0.0.1", 0)) as port:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(path := f"{folder}/gateway.sock")
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        haproxy.add_socket(server, path)
        serving = asyncio.create_task(server.serve([port]))

        for uds in (path, None):
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=uds)) as client:
                assert (await client.get(url)).text == "http"
                assert (await client.get(url, headers={"X-Forwarded-Proto": "https"})).text == "https"

        server.should_exit = True
        await serving
        with socket.socket(socket.AF_UNIX) as late:
            assert late.connect_ex(path) != 0
