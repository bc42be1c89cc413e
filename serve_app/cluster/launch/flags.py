"""What `forebay up` adds to a config. It adds the same to each later config, however that arrives."""

from contextlib import suppress
from copy import deepcopy

import msgspec

from serve_app.config.file import GATEWAY, ConfigFile, parse_config

FLAGS_VARIABLE = "FOREBAY_UP_FLAGS"


class Flags(msgspec.Struct, frozen=True):
    home: str  # Ray's processes have a private one. Replicas need the user's, for models and jobs.
    allow_anonymous: bool
    on_gpus: list[str] | None  # the models that get a GPU though they need none; None for all
    gpu_bytes: int | None = None  # of a real GPU

    @classmethod
    def decode(cls, text: str) -> "Flags":
        return msgspec.json.decode(text, type=cls)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def given_to(self, config: ConfigFile) -> ConfigFile:
        document = deepcopy(config.document)
        application = document["applications"][config.document["applications"].index(config.application)]
        for each in document["applications"]:
            with suppress(AttributeError, TypeError):  # if the block is malformed, Ray says so
                environment = each.get("runtime_env") or {}
                variables = {"HOME": self.home, **environment.get("env_vars", {})}
                each["runtime_env"] = environment | {"env_vars": variables}
        for model, entry in zip(config.settings.models, application["args"]["models"], strict=True):
            is_open = model.gpus_per_replica is None and not model.gpus
            if is_open and (self.on_gpus is None or model.name in self.on_gpus):
                entry["gpus_per_replica"] = 1
        if self.allow_anonymous:
            application["deployments"] = application.get("deployments") or [{"name": GATEWAY}]
            gateway = application["deployments"][0]
            live = gateway.get("user_config") or {}
            gateway["user_config"] = live | {"http": (live.get("http") or {}) | {"allow_anonymous": True}}
        return parse_config(document)
