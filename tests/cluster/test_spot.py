"""Spot nodes that come and go, on a Ray cluster of several local nodes."""

from load.bench.node_loss import lose_spot_nodes, spot_cluster
from tests.support.programs import need

ENDLESS_BUILD = "import time\n\n\ndef build(args):\n    time.sleep(3600)\n"


async def test_no_stream_is_lost_with_its_node_and_the_fleet_returns_to_spot_even_during_a_build():
    async def bring_node_during_a_build():
        (cluster.ray.folder / "endless.py").write_text(ENDLESS_BUILD)
        (application,) = cluster.config.document["applications"]
        environment = {"env_vars": {"PYTHONPATH": str(cluster.ray.folder)}}
        await cluster.ray.deploy([application | {"import_path": "endless:build", "runtime_env": environment}])
        await cluster.join(1, spot=True)
        (replica,) = await cluster.until_on_spot(1)
        assert replica["gpu"] == "T4"

    need("wget")
    async with spot_cluster(notice_s=5) as cluster:
        # A busy machine takes many seconds to start the hook. It returns as soon as its node is empty.
        result = await lose_spot_nodes(cluster, 24, hook_notice_s=40, bring_node=bring_node_during_a_build)

    figures = {figure.name: figure.value for figure in result.figures}
    assert (figures["streams lost or changed"], figures["notices heard"]) == (0, 2), result.table()
