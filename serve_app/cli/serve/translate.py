"""From the flags of `vllm serve` to a Serve config. Each flag is taken by exactly one step."""

import hashlib
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serve_app.cli.serve.flags import flag, known_flags
from serve_app.cli.serve.support import ALWAYS, AS_IT_IS, IGNORED, REFUSED, TUNING
from serve_app.cli.serve.values import read_lora_modules
from serve_app.config.engines import ENGINES
from serve_app.config.file import ConfigFile, document_of, parse_config
from serve_app.config.keys import KEYS_VARIABLE, is_guessable, name_for
from serve_app.config.live import Limits
from serve_app.config.variants import SHARED_WITH_VLLM
from serve_app.core.errors import ConfigError
from serve_app.engines.vllm.refusals import refusal_of

Flags = dict[str, Any]

# Flags that are a setting under another name.
_OF_MODEL = {
    **{theirs: ours for theirs, ours in SHARED_WITH_VLLM.items() if theirs != "tensor_parallel_size"},
    "chat_template": "chat_template",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "generation_config": "generation_config",
    "override_generation_config": "sampling_defaults",
    "tool_call_parser": "tool_format",
    "reasoning_parser": "reasoning_format",
}
_OF_LIVE = {
    "allow_anonymous": ("http", "allow_anonymous"),
    "allowed_origins": ("http", "allowed_origins"),
    "sse_keep_alive_interval": ("http", "keepalive_s"),
    "enable_force_include_usage": ("http", "force_include_usage"),
    "return_tokens_as_token_ids": ("http", "return_tokens_as_token_ids"),
    "enable_tokenizer_info_endpoint": ("http", "tokenizer_info"),
    "max_num_queued_reqs": ("limits", "queue_requests"),
    "max_num_queued_tokens": ("limits", "queue_tokens"),
}
_OF_LISTENER = ("host", "port", "ssl_keyfile", "ssl_certfile", "root_path")
HTTP_FLAGS = {*_OF_LISTENER, *_OF_LIVE, "api_server_count", "api_key", "print_config"}
PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
_CPU_DTYPES = {"half": "float16", "float": "float32"}
_LIMITING_IMAGES = {"language_model_only", "limit_mm_per_prompt"}
_DEFAULTS = ("auto", "hf")


@dataclass
class Translation:
    """`model` is the one entry of `args.models`, which is not complete until an engine is chosen."""

    model: dict[str, Any] = field(default_factory=dict)
    live: dict[str, Any] = field(default_factory=dict)
    http_options: dict[str, Any] = field(default_factory=lambda: {"host": "127.0.0.1", "port": 8000})
    gateways: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # variables that no config may hold
    engine_flags: Flags = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def needing_vllm(self) -> list[str]:
        return [
            name
            for name, value in self.engine_flags.items()
            if name not in TUNING | {"dtype", "runner", "convert", "download_dir"}
            and value not in (*_DEFAULTS, False)
            and not (name.endswith("_parallel_size") and value == 1)
        ]

    @property
    def gpus(self) -> int:
        return math.prod(int(self.engine_flags.get(name, 1)) for name in PARALLEL_SIZES)

    @property
    def model_name(self) -> str:
        return str(self.model.get("name", self.model["model"]))

    def use_engine(self, engine: str, *, on_cpu: bool = False) -> None:
        settings = self._for_vllm(on_cpu) if ENGINES[engine].takes_vllm_arguments else self._for_other(engine)
        self.model = {"model": self.model["model"], "engine": engine, **self.model, **settings}

    def config(self) -> ConfigFile:
        # This imports the hub's client, which must wait until `variables` are in the environment.
        from serve_app.engines.vllm.arguments import engine_arguments

        runtime_env = {"env_vars": self.variables} if self.variables else None  # parsing drops what is None
        document: dict[str, Any] = {"http_options": self.http_options}
        document |= document_of(
            self.model, self.live, {"num_replicas": self.gateways}, runtime_env=runtime_env
        )
        try:
            config = parse_config(document)
            if (model := config.settings.models[0]).spec.takes_vllm_arguments:
                engine_arguments(model)
        except ConfigError as error:
            raise ConfigError(_in_flags(str(error))) from None
        return config

    def _for_vllm(self, on_cpu: bool) -> dict[str, Any]:
        block = {name: value for name, value in self.engine_flags.items() if name != "tensor_parallel_size"}
        return {"gpus_per_replica": 0 if on_cpu else self.gpus, **({"vllm": block} if block else {})}

    def _for_other(self, engine: str) -> dict[str, Any]:
        if names := self.needing_vllm:
            raise ConfigError(
                f"{', '.join(map(flag, names))}: the {engine} engine cannot honour this. "
                "Remove it, or use the vllm engine, which needs vLLM and a GPU."
            )
        if names := [name for name in self.engine_flags if name in TUNING - _LIMITING_IMAGES]:
            self.notes.append(f"Ignoring {', '.join(map(flag, names))}: the engine is {engine}, not vLLM.")
        dtype = self.engine_flags.get("dtype", "auto")
        return {} if dtype == "auto" else {"transformers": {"dtype": _CPU_DTYPES.get(dtype, dtype)}}


def translate(given: Flags) -> Translation:
    flags, result = dict(given), Translation()
    if flags.get("distributed_executor_backend") == "ray":
        del flags["distributed_executor_backend"]
        result.notes.append(
            "--distributed-executor-backend ray: Ray places a replica, and vLLM's 'mp' runs there. "
            "If a node has fewer than 8 GPUs, add --nnodes."
        )
    _refuse(flags)
    _pass_over(flags, result)
    for step in (_take_secrets, _take_model, _take_adapters, _take_images, _take_scaling, _take_server):
        step(flags, result)
    if left := [name for name in flags if known_flags()[name].get("server")]:
        raise ConfigError(f"{', '.join(map(flag, left))}: Forebay has no such setting. Remove it.")
    result.engine_flags = flags
    return result


def _in_flags(message: str) -> str:
    """Name settings as the flags that set them."""
    by_setting = {ours: theirs for theirs, ours in _OF_MODEL.items()}
    by_setting |= {"image_hosts": "allowed_media_domains", "image_processor": "mm_processor_kwargs"}
    by_setting |= {"max_images": "limit_mm_per_prompt"}
    by_setting |= {ours: theirs for theirs, (_, ours) in _OF_LIVE.items()}

    def spell(match: re.Match[str]) -> str:
        name = by_setting.get(match[1], match[1])
        return flag(name) if name in known_flags() else match[1]

    return re.sub(r"(?:args\.models\[0\]|user_config\.(?:http|limits)|\bvllm)\.(\w+)", spell, message)


def _refuse(flags: Flags) -> None:
    refused: dict[str, list[str]] = {}
    for name, value in list(flags.items()):
        if name in REFUSED and (value is False or value in AS_IT_IS.get(name, ())):
            del flags[name]
        elif name in IGNORED:
            continue
        elif remedy := REFUSED.get(name) or refusal_of(name, value):
            refused.setdefault(remedy, []).append(flag(name))
    if flags.get("data_parallel_size", 1) > 1 and flags.get("enable_expert_parallel"):
        remedy = "Replicas share no experts. Spread one replica over the GPUs with --tensor-parallel-size."
        refused[remedy] = ["--data-parallel-size with --enable-expert-parallel"]
    if refused:
        raise ConfigError("\n".join(f"{', '.join(names)}: {remedy}" for remedy, names in refused.items()))


def _pass_over(flags: Flags, result: Translation) -> None:
    for name in list(flags):
        if name in IGNORED or (name in ALWAYS and flags[name] is False):
            result.notes.append(f"Ignoring {flag(name)}: {IGNORED.get(name, 'Forebay has no such switch')}.")
        if name in IGNORED or name in ALWAYS:
            del flags[name]


def _take_secrets(flags: Flags, result: Translation) -> None:
    if isinstance(token := flags.pop("hf_token", None), str):
        result.secrets["HF_TOKEN"] = token
    if keys := flags.pop("api_key", None):
        result.secrets[KEYS_VARIABLE] = ",".join(map(_key_entry, keys))
        if len(set(map(is_guessable, keys))) > 1:
            raise ConfigError(
                f"--api-key: each word after it is a secret, and one is short enough to be a name. "
                f"To name keys, set {KEYS_VARIABLE}=NAME:SECRET,NAME:SECRET."
            )


def _key_entry(key: str | None) -> str:
    if not key or not re.fullmatch(r"[^\s,]*[^\W_][^\s,]*", key) or key != key.strip(":'\""):
        raise ConfigError(
            "--api-key: a key cannot be empty, lack a letter or digit, hold a space or a comma, "
            "or begin or end with a colon or a quote."
        )
    # Stored work belongs to a key's name. Earlier releases named these keys by their hash, so that stays.
    is_odd = ":" in key or key.startswith("#")
    name = f"key-{hashlib.sha256(key.encode()).hexdigest()[:8]}" if is_odd else name_for(key)
    return f'{name}:"{key}"'


def _take_model(flags: Flags, result: Translation) -> None:
    model = result.model
    model["model"] = flags.pop("model")
    if names := list(filter(None, flags.pop("served_model_name", ()))):
        model["name"] = names[0]
    if names[1:]:
        model["aliases"] = names[1:]
    if flags.get("max_model_len") == -1:
        del flags["max_model_len"]
        result.notes.append(
            "--max-model-len auto means the model's whole context. If that does not fit, give a number."
        )
    if flags.get("generation_config") == "vllm":
        flags["generation_config"] = "none"
    model |= {ours: flags.pop(theirs) for theirs, ours in _OF_MODEL.items() if theirs in flags}
    if not model.get("reasoning_format", True):
        del model["reasoning_format"]
    if flags.get("tokenizer_mode", "auto") not in _DEFAULTS:
        result.notes.append(
            "--tokenizer-mode reaches vLLM alone: the gateway reads the Hugging Face tokenizer."
        )
    for name in PARALLEL_SIZES:
        if flags.get(name, 1) < 1:
            raise ConfigError(f"{flag(name)}: expected 1 or more, not {flags[name]}.")


def _take_adapters(flags: Flags, result: Translation) -> None:
    if entries := flags.pop("lora_modules", None):
        if not result.model.get("lora"):
            raise ConfigError("--lora-modules needs --enable-lora.")
        result.live["adapters"] = read_lora_modules(entries, result.model_name, result.notes)


def _take_images(flags: Flags, result: Translation) -> None:
    """The two flags that limit images also stay vLLM's, which sizes its memory by them."""
    if hosts := flags.pop("allowed_media_domains", None):
        result.live.setdefault("http", {})["image_hosts"] = hosts
    if not isinstance(limits := flags.get("limit_mm_per_prompt", {}), dict):
        raise ConfigError("""--limit-mm-per-prompt: expected an object, such as '{"image": 4}'.""")
    counts = {kind: each.get("count") if isinstance(each, dict) else each for kind, each in limits.items()}
    if others := [kind for kind, count in counts.items() if kind != "image" and count]:
        raise ConfigError(f"--limit-mm-per-prompt: Forebay takes images, but no {others[0]}. Set it to 0.")
    if (count := 0 if flags.get("language_model_only") else counts.get("image")) is not None:
        result.model["max_images"] = count
        if isinstance(count, int) and count > Limits().images:
            result.live.setdefault("limits", {})["images"] = count
    if (settings := flags.pop("mm_processor_kwargs", None)) is not None:
        result.model["image_processor"] = settings


def _take_scaling(flags: Flags, result: Translation) -> None:
    bounds: dict[str, int] = {
        name: flags.pop(name) for name in ("min_replicas", "max_replicas") if name in flags
    }
    copies: int = flags.pop("data_parallel_size", 1)
    if copies != 1:
        if bounds:
            raise ConfigError("--data-parallel-size also sets the replicas. Keep it or --min/max-replicas.")
        result.notes.append(
            f"--data-parallel-size {copies} starts {copies} replicas, each with the whole model."
        )
    least = bounds.get("min_replicas", copies)
    most = bounds.get("max_replicas", max(least, 1))
    if not 0 <= least <= most > 0:
        raise ConfigError(
            f"--min-replicas ({least}) must be from 0 to --max-replicas ({most}), which must be 1 or more."
        )
    result.live["scaling"] = {result.model_name: {"min_replicas": least, "max_replicas": most}}


def _take_server(flags: Flags, result: Translation) -> None:
    result.http_options |= {name: flags.pop(name) for name in _OF_LISTENER if name in flags}
    result.gateways = flags.pop("api_server_count", None)
    if result.gateways is not None and result.gateways < 1:
        raise ConfigError(f"--api-server-count: expected 1 or more, not {result.gateways}.")
    if flags.get("sse_keep_alive_interval") == 0:
        del flags["sse_keep_alive_interval"]
        result.notes.append("Ignoring --sse-keep-alive-interval 0: a silent stream always gets comments.")
    for theirs, (section, ours) in _OF_LIVE.items():
        if theirs in flags:
            result.live.setdefault(section, {})[ours] = flags.pop(theirs)
    if flags.pop("enable_log_requests", False):
        result.live.setdefault("http", {})["access_log"] = "-"
    if folder := flags.get("download_dir"):
        result.variables["HF_HUB_CACHE"] = str(Path(folder).expanduser().absolute())
    if endpoint := flags.pop("otlp_traces_endpoint", None):
        result.variables["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = endpoint
