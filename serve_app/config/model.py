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
    create_model,
    field_validator,
    model_validator,
)

from serve_app.config.base import Section, any_case
from serve_app.config.engines import (
    ENGINE_FOR_CPUS,
    ENGINE_FOR_GPUS,
    ENGINES,
    SimulatedSettings,
    TransformersSettings,
)
from serve_app.config.formats import ReasoningFormatSetting, ToolFormatSetting
from serve_app.config.gpus import GPU_TYPES, NODE_GPUS, suggest_gpu
from serve_app.config.live import Scaling
from serve_app.config.model_checks import check_together
from serve_app.config.variants import SHARED_WITH_VLLM, in_our_names, on_type
from serve_app.core.engine import EngineSpec
from serve_app.core.request import OPTION_TYPES, OPTIONS

_MAX_LORAS = 8

if TYPE_CHECKING:
    _EngineName = str
else:
    _EngineName = Literal[*ENGINES]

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
    shared_cache: str | None = Field(None, json_schema_extra={"pattern": "^/"})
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
        return [on_type(self, entry) for entry in self.gpu] if isinstance(self.gpu, list) else [self]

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

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key == "adapters":
            return "'adapters' is a live setting. Move it to the Gateway deployment's user_config."
        if key in Scaling.model_fields:
            return (
                f"'{key}' is a live setting. Move it to the Gateway deployment's "
                "user_config.scaling, where changing it reloads no model."
            )
        if key in ("dtype", "quantization"):
            return f"'{key}' belongs in the engine's block, as in 'vllm: {{{key}: ...}}'."
        if key in SHARED_WITH_VLLM:
            return f"unknown key '{key}'. Did you mean '{SHARED_WITH_VLLM[key]}'?"
        return super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = in_our_names({**data, "name": data.get("name") or data.get("model")})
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
            raise ValueError(f"unknown GPU type '{gpu}'. {suggest_gpu(gpu)} Leave it out for any GPU.")
        return gpu

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        check_together(self)
        return self


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
