"""The variables of RunPod's vLLM worker, as Forebay's settings.

That worker makes a flag of `vllm serve` from each variable that has a flag's name. So does this one.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter

from serve_app.cli.serve.command_line import merged, parse_words, read_command_line
from serve_app.cli.serve.flags import flag, known_flags
from serve_app.cli.serve.run import export, fit_to_machine
from serve_app.cli.serve.support import REMOVED
from serve_app.cli.serve.translate import HTTP_FLAGS, PARALLEL_SIZES, Translation, translate
from serve_app.config.file import ConfigFile, read_config, validate
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError
from serve_app.engines.vllm.refusals import each

_DAY_S = 86_400
_EXTRA = "VLLM_EXTRA_ARGS"

# These win over the variable that has their flag's name.
_ALIASES = {
    "MODEL_NAME": "model",
    "MODEL_REVISION": "revision",
    "TOKENIZER_NAME": "tokenizer",
    "NUM_GPU_SHARD": "tensor_parallel_size",
    "CUSTOM_CHAT_TEMPLATE": "chat_template",
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "served_model_name",
    "OPENAI_RESPONSE_ROLE": "response_role",
    "VLLM_CONFIG_FILE": "config",
}
# In an environment these names belong to other programs, or to the hub's client.
_NOT_VARIABLES = ("host", "port", "api_key", "model", "config", "engine", "log_level", "hf_token")
# Of the flags that vLLM has dropped, those that changed a model's answers.
_REFUSED = ("task", "rope_scaling", "rope_theta", "override_pooler_config")
_NO_LISTENER = "the worker takes jobs from the platform, and has no HTTP server"
_IGNORED = {
    **each(
        "DEVICE SCHEDULER_DELAY_FACTOR CUDA_GRAPH_SIZES DISABLE_MM_PREPROCESSOR_CACHE ENABLE_LORA_BIAS "
        "ENABLE_MULTIMODAL_ENCODER_DATA_PARALLEL EPLB_LOG_BALANCEDNESS EPLB_STEP_INTERVAL EPLB_WINDOW_SIZE "
        "NUM_REDUNDANT_EXPERTS LOGITS_PROCESSOR_PATTERN LORA_EXTRA_VOCAB_SIZE MAX_LONG_PARTIAL_PREFILLS "
        "MAX_NUM_PARTIAL_PREFILLS NUM_LOOKAHEAD_SLOTS MAX_CONTEXT_LEN_TO_CAPTURE MAX_SEQ_LEN_TO_CAPTURE "
        "NUM_SCHEDULER_STEPS CALCULATE_KV_SCALES OVERRIDE_ATTENTION_DTYPE GUIDED_DECODING_BACKEND "
        "GUIDED_DECODING_DISABLE_FALLBACK GUIDED_DECODING_DISABLE_ANY_WHITESPACE "
        "GUIDED_DECODING_DISABLE_ADDITIONAL_PROPERTIES",
        "vLLM no longer has it",
    ),
    **each(
        "SPECULATIVE_METHOD SPECULATIVE_MODEL NUM_SPECULATIVE_TOKENS NGRAM_PROMPT_LOOKUP_MAX "
        "NGRAM_PROMPT_LOOKUP_MIN SPECULATIVE_DISABLE_BY_BATCH_SIZE SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE "
        "SPECULATIVE_ENFORCE_EAGER SPECULATIVE_MAX_MODEL_LEN SPECULATIVE_MODEL_REVISION "
        "SPECULATIVE_QUANTIZATION",
        "only SPECULATIVE_CONFIG turns on speculative decoding",
    ),
    **each(
        "DEFAULT_MIN_BATCH_SIZE DEFAULT_BATCH_SIZE_GROWTH_FACTOR MIN_BATCH_SIZE BATCH_SIZE_GROWTH_FACTOR",
        "every yield has DEFAULT_BATCH_SIZE items",
    ),
    **each("VLLM_STARTUP_TIMEOUT REQUEST_TIMEOUT", "the platform's own time-outs apply"),
    **each("RAW_OPENAI_OUTPUT VLLM_PORT VLLM_BASE_URL VLLM_API_KEY", _NO_LISTENER),
    **each("VLLM_VERSION TRANSFORMERS_VERSION", "the worker installs nothing"),
    "VLLM_ATTENTION_BACKEND": "ATTENTION_BACKEND has taken its place",
}


class _WorkerVariables(BaseModel):
    GPU_MEMORY_UTILIZATION: float | None = Field(None, gt=0, le=1)
    MAX_CONCURRENCY: PositiveInt = 100
    DEFAULT_BATCH_SIZE: PositiveInt = 10


@dataclass(frozen=True)
class WorkerSettings:
    settings: Settings
    live: LiveSettings
    max_concurrency: int
    batch_size: int
    notes: list[str]  # for the log, such as the variables that have no effect


def worker_settings(environ: Mapping[str, str], config: Path | None = None) -> WorkerSettings:
    """The variables apply to the config's first model, and win over it."""
    # RunPod's templates leave unused variables empty, and write "None" for no quantisation.
    given = {name: text.strip() for name, text in environ.items() if text.strip().lower() not in ("", "none")}
    own = validate(
        _WorkerVariables, {name: given[name] for name in _WorkerVariables.model_fields if name in given}, ""
    )
    for name in _REFUSED:
        if given.get(name.upper(), "auto") != "auto":
            raise ConfigError(f"{name.upper()}: vLLM no longer has it. {REMOVED[name]}")
    if not (config or given.keys() & {"MODEL_NAME", "VLLM_CONFIG_FILE", _EXTRA}):
        raise ConfigError("Set MODEL_NAME to a Hugging Face id or a folder, or pass a config.")
    file = read_config(config) if config else None
    variables = {name: name.upper() for name in known_flags() if name not in _NOT_VARIABLES}
    variables = {name: each for name, each in variables.items() if each in given and each not in _IGNORED}
    variables |= {name: variable for variable, name in _ALIASES.items() if variable in given}
    as_variables = {flag(name): variable for name, variable in variables.items()}

    def in_variables(message: str) -> str:
        return re.sub(r"(--[\w-]+)(?:/-[\w-]+)*", lambda word: as_variables.get(word[1], word[0]), message)

    extra = _extra_words(given.get(_EXTRA, ""))
    notes = [f"Ignoring {name}: {reason}." for name, reason in _IGNORED.items() if name in given]
    try:
        words = [word for name, variable in variables.items() for word in _words(name, given[variable])]
        settings, live = _translate([*words, *extra], file, notes)
    except ConfigError as error:
        raise ConfigError(in_variables(str(error))) from None
    notes = list(map(in_variables, notes))
    # The platform bounds the waiting jobs and their time, so the queue here must not refuse them.
    queue_requests = own.MAX_CONCURRENCY * live.limits.choices
    limits = live.limits.model_copy(update={"queue_requests": queue_requests, "queue_wait_s": _DAY_S})
    # The platform also does the scaling: a worker is one replica.
    live = live.model_copy(update={"limits": limits, "scaling": {}, "shares": {}})
    return WorkerSettings(settings, live, own.MAX_CONCURRENCY, own.DEFAULT_BATCH_SIZE, notes)


def _extra_words(text: str) -> list[str]:
    try:
        parse_words(words := shlex.split(text))
    except (ValueError, ConfigError) as error:
        raise ConfigError(f"{_EXTRA}: {error}") from None
    return words


def _words(name: str, text: str) -> list[str]:
    """A variable's value, as a command line would give it."""
    entry = known_flags()[name]
    if entry["type"] in ("bool", "true"):
        try:
            if TypeAdapter(bool).validate_python(text):
                return [flag(name)]
        except ValueError:
            raise ConfigError(f"{flag(name)}: expected true or false, not {text[:80]!r}.") from None
        return [flag(f"no_{name}")] if entry["type"] == "bool" else []
    if (name, text) == ("max_num_batched_tokens", "0"):  # a template's way to leave it to vLLM
        return []
    if entry.get("nargs") not in ("+", "*") or text.startswith("{"):
        return [f"{flag(name)}={text.lower() if name == 'quantization' else text}"]
    if not text.startswith("["):
        return [flag(name), *text.replace(",", " ").split()]
    try:
        items = [item if isinstance(item, str) else json.dumps(item) for item in json.loads(text)]
    except ValueError as error:
        raise ConfigError(f"{flag(name)}: expected a JSON list. {error}.") from None
    return [flag(name), *items] if items else []


def _translate(words: list[str], file: ConfigFile | None, notes: list[str]) -> tuple[Settings, LiveSettings]:
    first = file.settings.models[0] if file else None
    defaults = [f"--model={first.model}", f"--served-model-name={first.name}"] if first else []
    flags = read_command_line([*defaults, *words])
    for name in [name for name in flags if name in HTTP_FLAGS]:
        notes.append(f"Ignoring {flag(name)}: {_NO_LISTENER}.")
        del flags[name]
    for name in ("data_parallel_size", "min_replicas", "max_replicas"):
        if flags.pop(name, 1) != 1:
            raise ConfigError(f"{flag(name)}: a worker is one replica. Remove it, and run more workers.")
    engine = flags.pop("engine", None)
    export(line := translate(flags))
    if file is None:
        made = fit_to_machine(line, engine)
        settings, live = made.settings, made.live
    else:
        line.use_engine(engine or file.settings.models[0].engine)
        settings, live = _over_config(file, line, flags)
    notes += line.notes
    return settings, live


def _over_config(file: ConfigFile, line: Translation, flags: dict[str, Any]) -> tuple[Settings, LiveSettings]:
    line.config()  # so that what is wrong with a variable is told by the variable's name
    # A command line has its own default for this, which must not replace the config's.
    if not flags.keys() & PARALLEL_SIZES:
        line.model.pop("gpus_per_replica", None)
    first, *others = (model.model_dump() for model in file.settings.models)
    settings = validate(Settings, {"models": [merged(first, line.model), *others]}, "")
    live = merged(file.live.model_dump(exclude_unset=True), line.live)
    return settings, validate(LiveSettings, live, "")
