"""The settings of one served model. Changing one restarts replicas."""

import hashlib
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from serve_app.config.base import Section, any_case, suggest
from serve_app.config.engines import (
    ENGINE_FOR_CPUS,
    ENGINE_FOR_GPUS,
    ENGINES,
    SimulatedSettings,
    TransformersSettings,
)
from serve_app.config.formats import ReasoningFormatSetting, ToolFormatSetting
from serve_app.config.gpus import GPU_TYPES, NODE_GPUS
from serve_app.config.live import Scaling
from serve_app.core.engine import EngineSpec
from serve_app.core.request import OPTION_TYPES, OPTIONS

_MAX_LORAS = 8

if TYPE_CHECKING:
    _EngineName = str
else:
    _EngineName = Literal[*ENGINES]

# vLLM's names for the settings that every engine shares. Either spelling may be used.
SHARED_WITH_VLLM = {
    "max_model_len": "context_tokens",
    "max_num_seqs": "slots",
    "max_num_batched_tokens": "prefill_tokens",
    "max_logprobs": "max_logprobs",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "tokenizer_revision": "tokenizer_revision",
    "trust_remote_code": "trust_remote_code",
    "tensor_parallel_size": "gpus_per_replica",
    "nnodes": "nodes_per_replica",
    "enable_lora": "lora",
    "max_loras": "max_loras",
    "max_cpu_loras": "max_cpu_loras",
    "max_lora_rank": "max_lora_rank",
    "kv_offloading_size": "host_cache_gib",
}
OTHER_PARALLEL_SIZES = ("pipeline_parallel_size", "prefill_context_parallel_size")

# What may differ between a model's GPU types. The rest is promised to clients, whichever replica answers.
_BLOCKS = ("vllm", "transformers", "simulated")
_OF_A_TYPE = ["gpus_per_replica", "slots", "prefill_tokens", "spare_prefill_tokens", "host_cache_gib"]
_OF_A_TYPE += ["nodes_per_replica", "max_loras", "max_cpu_loras", *_BLOCKS]
# These arguments of vLLM's choose the weights, or tell the gateway what a prompt may be.
_OF_THE_MODEL = ["hf_overrides", "model_weights", "tokenizer_mode", "config_format", "disable_sliding_window"]
_OF_THE_MODEL += ["language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs"]
_DTYPE_NAMES = {"half": "float16", "float": "float32"}


_SAMPLING_FIELDS: dict[str, Any] = {
    name: (OPTION_TYPES[name] | None, Field(None, ge=option.low, le=option.high, description=option.meaning))
    for name, option in OPTIONS.items()
    if option.model_default
}


class SamplingDefaults(create_model("OptionDefaults", __base__=Section, **_SAMPLING_FIELDS)):  # type: ignore[misc]
    """What a request gets for a field that it leaves out. These win over `generation_config`."""

    max_tokens: PositiveInt | None = None
    """The length of a reply that would otherwise run to the end of the context. Also `max_new_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _transformers_spelling(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {"max_tokens" if key == "max_new_tokens" else key: value for key, value in data.items()}


class ModelSettings(Section):
    """One model, served by its own replicas."""

    model: str = Field(min_length=1)
    """A Hugging Face id, a local folder, or a folder in a [bucket](models.md#weights-in-a-bucket)."""
    name: str = ""
    """What clients call it. By default, the same as `model`."""
    aliases: list[Annotated[str, Field(min_length=1)]] = []
    """More names that clients may call it. Replies, metrics and `scaling` use `name`."""
    engine: Annotated[_EngineName, any_case] = ENGINE_FOR_GPUS
    """Only this engine's block below applies, so changing engines is one line."""
    task: Annotated[Literal["generate", "embed", "rerank", "transcribe"], any_case] = "generate"
    """`embed` for an embedding model, `rerank` for a cross-encoder. Whisper is `transcribe` by itself."""
    gpu: str | list[str | dict[str, Any]] | None = None
    """The GPU type that replicas must run on, such as `T4`, or [several](spot.md#several-gpu-types) in order
    of preference. By default, any."""
    spot: bool = False
    """Run on [spot nodes](spot.md) while there are any, and on others meanwhile."""
    gpus_per_replica: int | None = Field(None, ge=0)
    """By default 1 for `vllm` or with `gpu`, else 0. More spreads a replica over several GPUs."""
    nodes_per_replica: PositiveInt | None = None
    """The [nodes that a replica spans](gpus.md#a-replica-across-machines), each with an equal part of its
    GPUs. By default, one for every eight GPUs."""
    revision: str | None = None
    """A branch, tag or commit on the hub. It is [resolved once](models.md#versions)."""
    tokenizer: str | None = None
    """An id or folder to take the tokenizer from, if not the model's."""
    tokenizer_revision: str | None = None
    """The tokenizer's branch, tag or commit. By default `revision`, or `main` for a separate tokenizer."""
    chat_template: str | None = None
    """A Jinja template, or the path of a file that holds one, in place of the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`. A request's own win."""
    generation_config: str = Field("auto", min_length=1)
    """The `generation_config.json` that gives sampling defaults: the model's, a folder's, or `none`."""
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    """See the `sampling_defaults` block."""
    trust_remote_code: bool = False
    """Run code that ships with the model."""
    context_tokens: PositiveInt | None = None
    """The most tokens in prompt and reply together. By default, the model's own."""
    slots: PositiveInt | None = None
    """Requests that one replica runs at once. By default vLLM's choice, or 16."""
    prefill_tokens: PositiveInt | None = None
    """Prompt tokens that one step takes. By default, the engine's choice."""
    spare_prefill_tokens: PositiveInt | None = None
    """Prompt tokens of batches in one step, beside live traffic. By default, `prefill_tokens` / 32."""
    host_cache_gib: float = Field(0, ge=0, allow_inf_nan=False)
    """Host memory in which each replica [keeps KV cache](caches.md) that its GPUs have no room for."""
    shared_cache: str | None = Field(None, pattern="^/")
    """The absolute path of a folder in which all replicas [keep KV cache](caches.md) for each other."""
    shared_cache_gib: PositiveFloat = Field(100, allow_inf_nan=False)
    """The most that this folder holds, of all models together."""
    max_logprobs: int = Field(20, ge=-1)
    """The most alternatives that a request may ask for with each token. -1 is the whole vocabulary."""
    max_images: NonNegativeInt | None = None
    """Images in one request, if fewer than `limits.images`. 0 serves a vision model's text alone."""
    image_processor: dict[str, Any] = {}
    """The [settings of the model's image processor](images.md#an-images-cost) that decide an image's size."""
    matryoshka: bool | None = None
    """Whether the start of a vector is a vector too, so that a request may ask for fewer `dimensions`.
    By default, the model's files or its family tell."""
    lora: bool = False
    """Take the [adapters](adapters.md) that the live settings give it."""
    max_loras: PositiveInt = _MAX_LORAS
    """Different adapters that one replica runs at once. Each takes GPU memory, used or not. By default it
    follows a `max_cpu_loras` that is lower."""
    max_cpu_loras: PositiveInt | None = None
    """Adapters that one replica keeps loaded, in the host's memory. By default, four times `max_loras`."""
    max_lora_rank: int = Field(16, ge=1, le=512)
    """The highest rank of an adapter."""
    tool_format: ToolFormatSetting = "auto"
    """How the model writes tool calls: a format's name (ours or vLLM's), or a
    [declaration](tools.md#adding-a-format). `auto` tells from the chat template."""
    reasoning_format: ReasoningFormatSetting = "auto"
    """The same for its reasoning, or `none`. Naming or declaring one turns on the next two settings."""
    split_reasoning: bool | None = None
    """Return a chat's reasoning apart from its answer. By default, where the model's format is known.
    Always so where special tokens mark it."""
    reason_before_constraint: bool = False
    """With reasoning split, let the model reason before a forced call or a constrained answer. Otherwise it
    does only when a request asks for reasoning."""
    strict_tools: bool = False
    """Hold every call to its tool's schema, as if each tool said `strict: true`."""
    hold_call_tokens: NonNegativeInt = 64
    """Within this many tokens of `max_tokens`, a tool call is held back until it is complete, so the client
    never gets half of one. Other calls stream."""
    vllm: dict[str, Any] = {}
    """Any vLLM engine argument, such as `dtype` or `quantization`."""
    transformers: TransformersSettings = TransformersSettings()
    """See the `transformers` block."""
    simulated: SimulatedSettings = SimulatedSettings()
    """See the `simulated` block."""

    _commits: dict[str, str] = PrivateAttr({})
    _configured: "ModelSettings | None" = PrivateAttr(None)
    _folder_stamps: dict[str, str] = PrivateAttr({})

    def at_version(self, commits: dict[str, str], folder_stamps: dict[str, str]) -> Self:
        """These settings with commits for their revisions, and with what their folders hold now."""
        model = self.model_copy(update=commits)
        model._configured, model._commits, model._folder_stamps = self, commits, folder_stamps
        return model

    @property
    def as_configured(self) -> "ModelSettings":
        return self._configured or self

    @property
    def commits(self) -> dict[str, str]:
        """The commit that each revision was resolved to, by the name of its setting."""
        return self._commits

    @property
    def folder_stamps(self) -> dict[str, str]:
        return self._folder_stamps

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.aliases]))

    @property
    def spec(self) -> EngineSpec:
        return ENGINES[self.engine]

    @property
    def generates(self) -> bool:
        """Whether its engine makes tokens, and not vectors."""
        return self.task in ("generate", "transcribe")

    @property
    def vllm_arguments(self) -> dict[str, Any]:
        """The `vllm` block, if the engine takes it."""
        return self.vllm if self.spec.takes_vllm_arguments else {}

    @property
    def has_built_in_tokenizer(self) -> bool:
        return not (self.spec.loads_weights or self.tokenizer)

    @property
    def variants(self) -> "list[ModelSettings]":
        """The settings on each of its GPU types, the preferred first. None of them has a list in `gpu`."""
        return [self._on_type(entry) for entry in self.gpu] if isinstance(self.gpu, list) else [self]

    @property
    def gpu_type(self) -> str | None:
        """The preferred one."""
        return self.variants[0].gpu_type if isinstance(self.gpu, list) else self.gpu

    @property
    def gpus(self) -> int:
        if isinstance(self.gpu, list):
            return self.variants[0].gpus
        if self.gpus_per_replica is not None:
            return self.gpus_per_replica
        return int(self.spec.uses_gpus or self.gpu is not None)

    @property
    def nodes(self) -> int:
        if isinstance(self.gpu, list):
            return self.variants[0].nodes
        return self.nodes_per_replica or max(1, math.ceil(self.gpus / NODE_GPUS))

    @property
    def tier_bytes(self) -> int:
        """The size of the KV cache beyond the GPU."""
        return int(2**30 * (self.shared_cache_gib if self.shared_cache else self.host_cache_gib))

    @property
    def kept_adapters(self) -> int:
        return self.max_cpu_loras or 4 * self.max_loras

    @property
    def reserved_rank(self) -> int:
        """vLLM sizes its buffers only for certain ranks."""
        return next(rank for rank in (8, 16, 32, 64, 128, 256, 320, 512) if rank >= self.max_lora_rank)

    @property
    def fingerprint(self) -> str:
        """Equal for two settings when a stream begun under one can continue under the other."""
        identity = (not self.spec.loads_weights, self.model, self.revision, self.tokenizer, self.task)
        tokenizer = (self.tokenizer_revision,) if self.tokenizer_revision else ()
        # A folder has no revision to tell that its files were overwritten.
        stamps = tuple(filter(None, map(self._folder_stamps.get, (self.model, self.tokenizer or ""))))
        return _digest(identity + tokenizer + stamps)

    def precision(self, gpu_type: str | None = None) -> str:
        """How a replica holds the weights. A stream moves only between replicas for which it is equal."""
        if self.engine == ENGINE_FOR_CPUS:
            return self.transformers.dtype
        dtype, gpu = str(self.vllm.get("dtype") or "auto"), GPU_TYPES.get(self.gpu_type or gpu_type or "")
        if dtype == "auto" and self.spec.takes_vllm_arguments and gpu and not gpu.has_bfloat16:
            dtype = "float16"
        # Marlin is a kernel for the same weights.
        quantization = str(self.vllm.get("quantization") or "").removesuffix("_marlin")
        # A digest, since clients may be told the precision.
        others = [self.vllm.get(key) for key in ("quantization_config", "model_weights")]
        parts = _DTYPE_NAMES.get(dtype, dtype), quantization, _digest(others) if any(others) else ""
        return " ".join(filter(None, parts))

    def _on_type(self, entry: str | dict[str, Any]) -> "ModelSettings":
        own = {"type": entry} if isinstance(entry, str) else dict(entry)
        if not isinstance(gpu := own.pop("type", None), str):
            raise ValueError("each entry of 'gpu' is a GPU type, or a block that names one in 'type'.")
        data = {name: getattr(self, name) for name in self.model_fields_set} | own | {"gpu": gpu}
        for name in _BLOCKS:
            if isinstance(block := own.get(name), dict):
                data[name] = self.model_dump(include={name}, exclude_unset=True).get(name, {}) | block
        for key in own["vllm"] if isinstance(own.get("vllm"), dict) else ():
            if (ours := SHARED_WITH_VLLM.get(str(key).replace("-", "_"), "")) not in own:
                data.pop(ours, None)
        try:
            checked = ModelSettings.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"] if part != "gpu")
            raise ValueError(f"gpu {gpu}: {where}{first['msg'].removeprefix('Value error, ')}") from None
        changed = {name: value for name, value in checked if value != getattr(self, name)}
        shared = [f"vllm.{key}" for key in _OF_THE_MODEL if checked.vllm.get(key) != self.vllm.get(key)]
        if shared := shared or sorted(changed.keys() - {"gpu", *_OF_A_TYPE}):
            raise ValueError(
                f"gpu {gpu}: '{shared[0]}' must be the same on every type, so that any replica can take any "
                f"request. Set it on the model. A type takes: {', '.join(_OF_A_TYPE)}."
            )
        return self.model_copy(update=changed)

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key == "adapters":
            return "'adapters' is a live setting. Move it to the Gateway deployment's user_config."
        if key in Scaling.model_fields:
            return (
                f"'{key}' is a live setting. Move it to the Gateway deployment's "
                "user_config.scaling, where changing it reloads no model."
            )
        if key in SHARED_WITH_VLLM:
            return f"unknown key '{key}'. Did you mean '{SHARED_WITH_VLLM[key]}'?"
        return super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {**data, "name": data.get("name") or data.get("model")}
        if isinstance(data.get("vllm"), dict):
            data["vllm"] = {str(key).replace("-", "_"): value for key, value in data["vllm"].items()}
            for theirs, ours in SHARED_WITH_VLLM.items():
                if (value := data["vllm"].pop(theirs, None)) is None:
                    continue
                if theirs == "tensor_parallel_size" and isinstance(value, int):
                    others = (data["vllm"].get(key) for key in OTHER_PARALLEL_SIZES)
                    value *= math.prod(each for each in others if isinstance(each, int) and each > 0)
                if data.get(ours) not in (None, value):
                    raise ValueError(f"'{ours}' and 'vllm.{theirs}' are one setting and differ. Keep one.")
                data[ours] = value
        if data.get("max_loras") is None and data.get("max_cpu_loras") in range(1, _MAX_LORAS):
            data["max_loras"] = data["max_cpu_loras"]
        return data

    @field_validator("gpu", mode="before")
    @classmethod
    def _known_gpu_type(cls, gpu: Any) -> Any:
        if not all(isinstance(each, str | dict) for each in (gpu if isinstance(gpu, list) else [gpu])):
            raise ValueError("this takes a GPU type, such as T4, or a list of them.")
        if isinstance(gpu, dict):
            return [gpu]
        if gpu == []:
            return None
        if isinstance(gpu, str) and (gpu := gpu.strip().upper()) not in GPU_TYPES:
            raise ValueError(
                f"unknown GPU type '{gpu}'. {suggest(gpu, list(GPU_TYPES))} Leave it out for any GPU."
            )
        return gpu

    @model_validator(mode="after")
    def _keeps_running_adapters(self) -> Self:
        if self.kept_adapters < self.max_loras:
            raise ValueError(f"max_cpu_loras ({self.max_cpu_loras}) is below max_loras ({self.max_loras}).")
        return self

    @model_validator(mode="after")
    def _has_one_tier(self) -> Self:
        tiers = {
            "host_cache_gib": self.host_cache_gib,
            "shared_cache": self.shared_cache,
            "vllm.kv_transfer_config": self.vllm_arguments.get("kv_transfer_config"),
        }
        if len(given := [name for name, value in tiers.items() if value]) > 1:
            raise ValueError(f"'{given[0]}' and '{given[1]}' each set a cache beyond the GPU. Keep one.")
        if given and not self.spec.cache_tiers:
            raise ValueError(
                f"the {self.engine} engine has only its own KV cache. Remove '{given[0]}', "
                f"or use 'engine: {ENGINE_FOR_GPUS}'."
            )
        if self.tier_bytes and self.task != "generate":
            raise ValueError(f"'{given[0]}' is for models that generate. Remove it.")
        return self

    @model_validator(mode="after")
    def _can_span_nodes(self) -> Self:
        if self.nodes == 1 or isinstance(self.gpu, list):  # each type is checked by itself
            return self
        if not self.spec.spans_nodes:
            raise ValueError(f"the {self.engine} engine runs on one node. Use 'engine: {ENGINE_FOR_GPUS}'.")
        if self.gpus % self.nodes:
            raise ValueError(
                f"{self.gpus} GPUs do not spread evenly over {self.nodes} nodes. "
                "Change 'gpus_per_replica' or 'nodes_per_replica'."
            )
        for name in ("lora", "host_cache_gib", "shared_cache"):
            if getattr(self, name):
                raise ValueError(f"'{name}' needs a replica on one node, not on {self.nodes}. Remove it.")
        return self

    @model_validator(mode="after")
    def _engine_can_serve(self) -> Self:
        spec, other = self.spec, f"use 'engine: {ENGINE_FOR_GPUS}'"
        if self.task not in spec.tasks:
            raise ValueError(f"the {self.engine} engine cannot {self.task}. Change 'task', or {other}.")
        if self.lora and not spec.adapters:
            raise ValueError(f"the {self.engine} engine runs no adapters. Remove 'lora', or {other}.")
        if self.gpus > 1 and spec.loads_weights and not spec.uses_gpus:
            raise ValueError(
                f"the {self.engine} engine runs on one GPU at most. Lower 'gpus_per_replica', or {other}."
            )
        types = [each.gpu for each in self.variants]
        if twice := [gpu for gpu in types if types.count(gpu) > 1]:
            raise ValueError(f"'gpu' names the {twice[0]} twice. Keep one.")
        if self.spot and not self.gpus:
            raise ValueError("'spot' is for models on GPUs. Remove it, or set 'gpu'.")
        if self.gpu and not self.gpus:
            raise ValueError(f"'gpu: {self.gpu}' needs a 'gpus_per_replica' of at least 1.")
        return self


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
