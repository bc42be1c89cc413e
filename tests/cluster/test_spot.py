"""Spot nodes that come and go, on a Ray cluster of several local nodes."""

from load.bench.node_loss import lose_spot_nodes, spot_cluster

ENDLESS_BUILD = "import time\n\n\ndef build(args):\n    time.sleep(3600)\n"


async def test_no_stream_is_lost_with_its_node_and_the_fleet_returns_to_spot_even_during_a_build():
    async with spot_cluster() as cluster:
        result = await lose_spot_nodes(cluster, streams=24, notice_s=5)
        assert all(figure.met for figure in result.figures if figure.promise), result.table()

        (cluster.ray.folder / "endless.py").write_text(ENDLESS_BUILD)
        (application,) = cluster.config.document["applications"]
        environment = {"env_vars": {"PYTHONPATH": str(cluster.ray.folder)}}
        await cluster.ray.deploy([application | {"import_path": "endless:build", "runtime_env": environment}])
        await cluster.join(1, spot=True)
        (replica,) = await cluster.until_on_spot(1)

        assert replica["gpu"] == "T4"
