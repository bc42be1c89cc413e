"""Gateways that scale on their own load, on real Ray."""

from contextlib import suppress

import httpx

from serve_app.cli.plan.proposal import scaling_keys
from tests.support.server import forebay_up, gateway_of, load_config, wait_for
from tests.support.streams import finish, start_streams


def scaled(busy_share):
    config = load_config("sim-fixed.yaml")
    gateway_of(config)["user_config"]["scaling"] = {}
    gateway_of(config).update(keys := scaling_keys(1, 2))
    keys["autoscaling_config"].update(upscale_delay_s=0, downscale_delay_s=0, look_back_period_s=2)
    keys["autoscaling_config"].update(metrics_interval_s=0.5)
    keys["autoscaling_config"]["policy"]["policy_kwargs"] = {"busy_share": busy_share}
    return config


def gateways(server):
    with suppress(httpx.HTTPError):
        return server.status()["gateways"]


def test_gateways_follow_their_load_and_the_one_that_goes_finishes_its_streams():
    # Any gateway is busier than the first share, and no two are busier than the second.
    with forebay_up(scaled(1e-6), "--allow-anonymous") as server:
        wait_for(lambda: gateways(server) == 2)
        streams = start_streams(server, 6, max_tokens=400, ignore_eos=True)
        server.apply(scaled(3))
        assert [usage["completion_tokens"] for _, usage in finish(streams)] == [400] * 6
        wait_for(lambda: gateways(server) == 1)
        # The flag lifts the check of Host, and outlasts a reload of the file.
        assert server.http.get("/v1/models", headers={"host": "llm.example"}).status_code == 200
