"""The settings that change in place: the Gateway deployment's `user_config`."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from serve_app.config.base import Section, any_case

DEFAULT_SHARE = "default"


def _host(entry: str) -> str:
    if not re.fullmatch(r"((\*\.)?[\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\])(:\d+)?", entry := entry.strip().lower()):
        raise ValueError(f"'{entry}' is not a host. Write it like cdn.example.com or *.example.com.")
    return entry


_Host = Annotated[str, AfterValidator(_host)]


class Scaling(Section):
    """The bounds and the target of one model's autoscaler. It learns the rest."""

    min_replicas: int = Field(1, ge=0)
    """0 lets the model rest with no replica."""
    max_replicas: int = Field(1, ge=1)
    """By default, `min_replicas` or 1."""
    min_on_demand: int = Field(0, ge=0)
    """For a model with `spot`: how many of its `min_replicas` are never on a [spot node](spot.md)."""
    target_queue_depth: PositiveFloat | None = None
    """Requests, queued plus running, to aim at for each replica. By default, what one can hold."""
    reserve: bool = True
    """Keep extra replicas while traffic has been bursty."""
    idle_s: NonNegativeFloat = 300
    """How long a model must be idle before its last replica goes."""
    first_token_s: float = Field(3, gt=0, le=86400)
    """The target: a request that waits longer for its first token is a miss."""
    miss_share: float = Field(0.05, ge=0, lt=1)
    """The share of requests that may miss `first_token_s`. 0.05 is 5%."""

    @model_validator(mode="before")
    @classmethod
    def _default_max(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("max_replicas") is None and data.get("min_replicas"):
            return {**data, "max_replicas": data["min_replicas"]}
        return data

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) is above max_replicas ({self.max_replicas})."
            )
        if self.min_on_demand > self.min_replicas:
            raise ValueError(
                f"min_on_demand ({self.min_on_demand}) is above min_replicas ({self.min_replicas})."
            )
        return self


class Limits(Section):
    """What a request may ask for. Each refusal names its limit."""

    body_bytes: PositiveInt = 50 * 2**20
    """The size of a request body."""
    body_timeout_s: PositiveFloat = 60
    """How long a body may pause, or lag behind a pace of 500 bytes a second."""
    json_depth: int = Field(128, ge=1, le=512)
    """How deep a body may nest."""
    choices: PositiveInt = 128
    """`n` and `best_of`."""
    prompts: PositiveInt = 2048
    """Prompts or texts to embed in one request."""
    documents: PositiveInt = 10_000
    """Documents to rank in one request."""
    counted_tokens: PositiveInt = 2**20
    """The longest prompt that the routes for counting tokens will count."""
    stop_strings: PositiveInt = 64
    """Stop strings in one request."""
    stop_string_chars: PositiveInt = 1024
    """The length of one stop string."""
    bad_words: int = Field(64, ge=1, le=64)
    """Entries of `bad_words` in one request."""
    logprobs: PositiveInt = 2**22
    """Alternatives for all tokens of a request together, if it asks for more than 20 with each."""
    beam_tokens: PositiveInt = 2**16
    """`max_tokens` for all beams of a beam search together."""
    clamp_max_tokens: bool = False
    """Lower a `max_tokens` that does not fit the context, and do not refuse it. Coding agents need this."""
    tokenize_tokens: PositiveInt = 262_144
    """Tokens in one call to `/tokenize` or `/detokenize`. A model's whole context always passes."""
    token_cache_bytes: NonNegativeInt = 256 * 2**20
    """A gateway's memory for the tokens of recent conversations, at about 10 bytes a token."""
    constraint_bytes: PositiveInt = 256 * 2**10
    """The size of a schema or regex."""
    constraint_compile_s: PositiveFloat = 2
    """The time to compile a schema or regex."""
    images: NonNegativeInt = 1500
    """Images in one request."""
    image_bytes: PositiveInt = 50 * 2**20
    """The files of one request's images, together. Those in the body also count towards `body_bytes`."""
    image_pixels: int = Field(2**26, ge=1, le=170_000_000)
    """The pixels of one image."""
    request_image_pixels: PositiveInt = 2**28
    """The pixels of one request's images, together."""
    open_image_bytes: PositiveInt = 2**30
    """The image files of one key's queued and running requests, in each gateway. Any one request passes."""
    image_fetch_s: PositiveFloat = 10
    """The time to fetch all of a request's images from `http.image_hosts`."""
    image_redirects: NonNegativeInt = 3
    """Redirects on the way to one image. Each must lead to a listed host."""
    audio_bytes: PositiveInt = 512 * 2**20
    """The file of one recording."""
    audio_s: int = Field(4 * 3600, ge=1, le=10**6)
    """The length of one recording."""
    open_audio_bytes: PositiveInt = 2**31
    """A gateway's temporary files for one key's recordings, at 32 kB a second. Any one request passes."""
    queue_requests: PositiveInt = 4096
    """Requests waiting for one model, in each gateway."""
    queue_tokens: PositiveInt = 2**24
    """Prompt tokens in that queue, at about 40 bytes each. An empty queue takes any one request."""
    queue_wait_s: PositiveFloat = 300
    """How long a request may wait while the model has a replica, besides [as a session](agents.md)."""
    startup_wait_s: PositiveFloat = 1800
    """How long a request may wait while the model's first replica starts."""
    slow_reader_s: PositiveFloat = 60
    """How long a client may stop reading before its generation is cancelled."""


class Recovery(Section):
    """When streams leave their replica."""

    heartbeat_timeout_s: float = Field(4, ge=1)
    """A replica that is silent for this long is frozen, and its streams migrate."""
    kill_after_s: float = Field(15, ge=1)
    """A replica that is silent for this long is killed. At most half of a model's go in this time."""
    max_losses: int = Field(8, ge=2)
    """If a request crashes this many replicas in a row, Forebay gives up on it."""
    stall_timeout_s: PositiveFloat = 60
    """An engine that holds work and makes no step for this long is hung."""
    drain_grace_s: NonNegativeFloat = 3
    """How long a replica that must go keeps its streams before it hands them over."""


class Share(Section):
    """One API key's part of the fleet."""

    weight: float = Field(1, ge=0.001, le=1_000_000)
    """Busy keys get tokens in proportion to their weights."""
    priority: int = Field(0, ge=-(2**63), le=2**63 - 1)  # what the link can carry
    """A higher priority is served first, and [pauses](tenants.md#priority) lower ones to make room."""
    max_concurrent_requests: PositiveInt | None = None
    """Requests queued or running."""
    requests_per_minute: PositiveInt | None = None
    """Requests admitted. A burst may use a minute's worth at once."""
    tokens_per_minute: PositiveInt | None = None
    """Prompt and generated tokens together. An open request counts with all that it may use."""
    tokens_per_day: NonNegativeInt | None = None
    """A [budget](usage.md#budgets) of prompt and generated tokens for each day, in UTC."""
    tokens_per_month: NonNegativeInt | None = None
    """The same for each calendar month."""
    cost_per_day: NonNegativeFloat | None = None
    """A budget in money for each day, at `prices`. The key may use only models that have a price."""
    cost_per_month: NonNegativeFloat | None = None
    """The same for each calendar month."""
    models: list[str] | None = None
    """The only models and adapters that the key may use and list. By default, all."""
    role: Annotated[Literal["operator", "client"] | None, any_case] = None
    """Only an `operator` reads `/status`, `/load` and `/metrics`. By default, a server's only key is one."""
    cache_group: str | None = Field(None, min_length=1)
    """Keys in one group share cached prefixes, and so can test guesses at each other's prompts."""

    @property
    def has_budget(self) -> bool:
        budgets = self.tokens_per_day, self.tokens_per_month, self.cost_per_day, self.cost_per_month
        return budgets != (None, None, None, None)

    @model_validator(mode="before")
    @classmethod
    def _own_cache_is_the_rule(cls, data: Any) -> Any:
        """The released manual's example has `own_prefix_cache: true`, which asks for what every key gets."""
        if not isinstance(data, dict):
            return data
        if data.get("own_prefix_cache") not in (None, True):
            raise ValueError("'own_prefix_cache' is gone. To share a cache, give keys one 'cache_group'.")
        return {key: value for key, value in data.items() if key != "own_prefix_cache"}


class Price(Section):
    """What a million tokens of one model cost, in `currency`."""

    input: float = Field(0, ge=0, le=1e12)
    """Prompt tokens. Only a speech model may leave it out."""
    cached_input: float | None = Field(None, ge=0, le=1e12)
    """Prompt tokens that were found in the cache. By default, the same as `input`."""
    output: float = Field(0, ge=0, le=1e12)
    """Generated tokens. A model that generates must give it."""
    minute: float = Field(0, ge=0, le=1e12)
    """What one minute of a recording costs, beside its tokens."""

    @model_validator(mode="after")
    def _prices_the_input(self) -> Self:
        if not self.model_fields_set & {"input", "minute"}:
            raise ValueError("give 'input', or for a speech model 'minute'.")
        return self


class Http(Section):
    """How the gateway treats its clients."""

    keys_file: str | None = None
    """A file of API keys, read again when it changes. By default, `FOREBAY_API_KEYS_FILE`."""
    allow_anonymous: bool = False
    """With no keys, let anyone call: from beyond loopback, and by any host name."""
    allowed_hosts: list[_Host] = []
    """With no keys, the names that may be in `Host` besides this machine's own, such as a proxy's."""
    allowed_origins: list[str] = []
    """Sites whose pages may call the API, such as `https://chat.example.com`, or `*`."""
    image_hosts: list[_Host] = []
    """Hosts that images may be fetched from: `cdn.example.com`, `*.example.com` or `10.0.0.5:9000`."""
    access_log: str | None = Field(None, min_length=1)
    """A file that gets one line of JSON for each request, or `-` for Forebay's own log."""
    require_model: bool = False
    """Refuse a chat, completion or embedding request with no `model`, as OpenAI does."""
    force_include_usage: bool = False
    """Put the usage so far in every chunk of a streamed chat or completion, asked for or not."""
    return_tokens_as_token_ids: bool = False
    """The default of the request field of this name."""
    tokenizer_info: bool = False
    """Serve `/tokenizer_info`, which shows a model's chat template to every client."""
    keepalive_s: PositiveFloat = 15
    """How long an event stream may be silent before a comment is sent."""
    frames_per_second: PositiveInt | None = 16_000
    """Beyond this many in a gateway, tokens share frames. Beyond a quarter of it, a token may wait 25 ms for
    the next frame. A request counts as 40; first and last tokens never wait."""


class AdapterSettings(Section):
    """One LoRA adapter. See [Adapters](adapters.md)."""

    model: str = Field(min_length=1)
    """The name of its base model, which must have `lora: true`."""
    path: str = Field(min_length=1)
    """A Hugging Face id, an `s3://` or `gs://` folder, or a folder that is on every machine."""
    revision: str | None = None
    """A branch, tag or commit on the hub, or the version of a bucket's files."""
    check_base_model: bool = True
    """Refuse it if its config tells of another base model. Turn this off for a renamed copy of the base."""


class Dialects(Section):
    """The settings of the older wire formats."""

    predict_max_tokens: PositiveInt = 30
    """The length of a `/predict` reply."""
    predict_temperature: float = Field(0.7, ge=0, le=2)
    """The temperature of `/predict`."""
    predict_top_p: float = Field(0.9, gt=0, le=1)
    """The top-p of `/predict`."""
    embedding_model: str | None = None
    """Send `/embedding` to this embedding model, not to the default model's input embeddings."""


class LiveSettings(Section):
    """`serve deploy` changes these without restarting anything."""

    scaling: dict[str, Scaling] = {}
    """By model name. A model that is left out has one replica."""
    adapters: dict[str, AdapterSettings] = {}
    """By the name that clients give as `model`."""
    limits: Limits = Limits()
    """See `limits`."""
    recovery: Recovery = Recovery()
    """See `recovery`."""
    shares: dict[str, Share] = {}
    """By key name. Once any is listed, a key that is left out gets the entry `default`, or else 403."""
    prices: dict[str, Price] = {}
    """By the name of a model or an adapter. An adapter that is left out has its base model's."""
    currency: Annotated[str, Field(pattern=r"^[a-z]{3}$"), any_case] = "usd"
    """The ISO 4217 code of the money in `prices` and budgets. It is only a label."""
    http: Http = Http()
    """See `http`."""
    dialects: Dialects = Dialects()
    """See `dialects`."""
    routing: Literal["warmest", "lighter_of_two", "least_loaded"] = "warmest"
    """Send a prompt to the replica that holds its prefix, the lighter of two at random, or the least busy."""

    @field_validator("shares", mode="before")
    @classmethod
    def _empty_entries(cls, shares: Any) -> Any:
        """`default:` with nothing under it is an entry with no limits."""
        if not isinstance(shares, dict):
            return shares
        return {name: {} if entry is None else entry for name, entry in shares.items()}

    def scaling_of(self, model: str) -> Scaling:
        return self.scaling.get(model, _DEFAULT_SCALING)

    def share_of(self, key_name: str) -> Share:
        return self.shares.get(key_name) or self.shares.get(DEFAULT_SHARE, _UNLIMITED)

    def with_keys(self, limits: Mapping[str, Mapping[str, Any]]) -> Self:
        """Each of these keys gets its own limits over those that it has here, and no role but its own."""
        if not limits:
            return self
        own = {
            name: self.share_of(name).model_copy(update={"role": "client", **fields})
            for name, fields in limits.items()
        }
        return self.model_copy(update={"shares": (self.shares or {DEFAULT_SHARE: _UNLIMITED}) | own})

    def is_open_to_all(self, names: Sequence[str]) -> bool:
        """Whether every key may use the model of these names, so that an error may name it to any."""
        return all(share.models is None or set(names) & set(share.models) for share in self.shares.values())

    def has_share(self, key_name: str) -> bool:
        return not self.shares or key_name in self.shares or DEFAULT_SHARE in self.shares


_DEFAULT_SCALING = Scaling()
_UNLIMITED = Share()
