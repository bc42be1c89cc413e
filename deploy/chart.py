"""The parts of the Helm chart that come from Forebay's own settings."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from serve_app.cli.plan.report import as_yaml
from serve_app.cluster.launch.connections import haproxy_balance
from serve_app.config.engines import ENGINES
from serve_app.config.gpus import GPU_TYPES, NODE_GPUS
from serve_app.config.live import LiveSettings, Scaling
from serve_app.config.settings import Settings

Schema = dict[str, Any]

_TEXT, _SWITCH, _OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
_TEXTS, _OBJECTS = {"type": "array", "items": _TEXT}, {"type": "array", "items": _OBJECT}


def facts() -> str:
    """What the templates need to know of the program."""
    return as_yaml(
        {
            "scalingKeys": list(Scaling.model_fields),
            "gpuTypes": list(GPU_TYPES),
            "nodeGpus": NODE_GPUS,
            "gpuEngines": [name for name, spec in ENGINES.items() if spec.uses_gpus],
            "haproxyBalance": haproxy_balance(),
        }
    )


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def values_schema() -> str:
    args, live = (each.model_json_schema(schema_generator=_Untitled) for each in (Settings, LiveSettings))
    definitions = args.pop("$defs") | live.pop("$defs")
    definitions["ModelSettings"]["properties"] |= definitions["Scaling"]["properties"]
    models = args["properties"].pop("models")
    del args["required"]
    pod = {
        "env": _map_of({"type": ["string", "object"]}),
        **dict.fromkeys(("labels", "annotations", "nodeSelector"), _map_of(_TEXT)),
        **dict.fromkeys(("resources", "affinity"), _OBJECT),
        **dict.fromkeys(("tolerations", "volumes", "volumeMounts", "envFrom"), _OBJECTS),
        **dict.fromkeys(("serviceAccountName", "priorityClassName", "runtimeClassName"), _TEXT),
        "drainWaitSeconds": _at_least(1),
        "spotNoticeSeconds": _at_least(1),
    }
    group = _block(**pod, maxPods=_at_least(1), largerGpu=_SWITCH)
    sizes = {"cpus": _at_least(1), "memoryGi": _at_least(1), "sleepGi": _at_least(0)}
    schema = _block(
        models=models,
        args=args,
        user_config=live,
        image=_block(repository=_TEXT, tag=_TEXT, pullSecrets=_TEXTS),
        secret=_block(name=_TEXT, create=_SWITCH),
        redis=_block(enabled=_SWITCH, external=_SWITCH, image=_TEXT, storageClass=_TEXT),
        cache=_block(hostPath=_TEXT, shared=_SWITCH, size=_TEXT, storageClass=_TEXT),
        ingress=_block(host=_TEXT, className=_TEXT, tlsSecret=_TEXT, annotations=_map_of(_TEXT)),
        networkPolicy=_block(enabled=_SWITCH, clientNamespaces=_TEXTS),
        monitoring=_block(enabled=_SWITCH, labels=_map_of(_TEXT)),
        pods=_block(**pod),
        head=_block(**pod),
        # With two, a gateway's restart refuses no request.
        gateways=_block(**pod, min_replicas=_at_least(2), max_replicas=_at_least(2)),
        workers=group,
        workerGroups=_map_of(group),
        spotLabels=_map_of(_TEXT) | {"minProperties": 1},
        gpuTypes=_map_of(_block(**sizes, nvidia=_TEXTS, gke=_TEXTS, larger=_TEXT)),
        **{"global": _OBJECT},  # Helm adds it to a chart that is part of another
    )
    schema |= {"required": ["models"], "$defs": definitions}
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Made by `python -m deploy.generate`.",
    }
    return json.dumps(head | schema, indent=1) + "\n"


def _block(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _map_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _at_least(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum}
