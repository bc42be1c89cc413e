"""The `vllm` block of a config refuses what `forebay serve` refuses."""

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError
from serve_app.engines.vllm.arguments import engine_arguments


def connector(name, role="kv_both", **more):
    return {"kv_connector": name, "kv_role": role, **more}


def offloading(**extra):
    return connector("OffloadingConnector", kv_connector_extra_config=extra)


def several(*connectors):
    return connector("MultiConnector", kv_connector_extra_config={"connectors": list(connectors)})


@pytest.mark.parametrize(
    "block",
    [
        {"distributed_executor_backend": "ray"},
        {"distributed_executor_backend": "external_launcher"},
        {"data_parallel_backend": "ray"},
        {"node_rank": 1},
        {"master_addr": "head"},
        {"ec_transfer_config": {"ec_role": "ec_producer"}},
        {"scheduling_policy": "priority"},
        {"override_generation_config": {"temperature": 0}},
        {"served_model_name": "chat"},
        {"kv_transfer_config": connector("NixlConnector")},
        {"kv_transfer_config": connector("MooncakeConnector")},
        {"kv_transfer_config": connector("DecodeBenchConnector")},
        {"kv_transfer_config": connector("LMCacheConnectorV1", "kv_producer")},
        {"kv_transfer_config": connector("Own", "kv_consumer", kv_connector_module_path="own")},
        {"kv_transfer_config": several(connector("OffloadingConnector"), connector("NixlConnector"))},
        {"kv_transfer_config": "NixlConnector"},
        {"kv_transfer_config": connector("ExampleConnector")},
        {"kv_transfer_config": several(connector("OffloadingConnector"), connector("LMCacheConnectorV1"))},
        {"kv_transfer_config": offloading(secondary_tiers=[{"type": "fs", "root_dir": "/kv"}])},
        {"kv_transfer_config": offloading(spec_name="FSOffloadingSpec")},
        {"kv_offloading_backend": "lmcache"},
    ],
)
def test_an_argument_that_cannot_work_is_refused_by_name(block):
    with pytest.raises(ConfigError, match=f"vllm.{next(iter(block))} of 'm'"):
        engine_arguments(ModelSettings(model="m", vllm=block))


@pytest.mark.parametrize(
    "block",
    [
        {"nnodes": 1, "distributed_executor_backend": "mp", "enable_elastic_ep": False},
        {"kv_transfer_config": several(connector("OffloadingConnector"), connector("LMCacheMPConnector"))},
        {"kv_transfer_config": connector("Own", kv_connector_module_path="own")},
    ],
)
def test_one_machine_and_a_cache_that_is_offloaded_reach_vllm(block):
    arguments = engine_arguments(ModelSettings(model="m", vllm=block))
    assert arguments.get("kv_transfer_config", {}).pop("kv_load_failure_policy", "recompute") == "recompute"
    assert block.items() <= arguments.items()
