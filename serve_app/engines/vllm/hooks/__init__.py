"""All that touches vLLM's internals, and the list of it. Importing this module does not import vLLM.

A hook is used only if the names that it needs exist, and if it then passes its trial in `trials.py`.

Runs in the worker and in vLLM's own processes. May import what `engines` may.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.errors import InvalidRequest
from serve_app.core.hooks import SPEED_HOOKS, note_lost_hook, use_speed_hook
from serve_app.engines.vllm.arguments import WORKER_EXTENSION, engine_arguments

CPU_WORKER = f"{__name__}.cpu_worker.CpuWorker"
_SCHEDULER = (
    "vllm.config:SchedulerConfig.get_scheduler_cls",
    "vllm.v1.core.sched.scheduler:Scheduler.add_request request",
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
)


@dataclass(frozen=True)
class Hook:
    """`applies` and `obstacle` take vLLM's config. An obstacle is a setting that rules the hook out."""

    effect: str  # of doing without it
    needs: tuple[str, ...] = ()  # "module:name", and after it the parameters that the hook passes
    applies: Callable[[Any], Any] = lambda config: True
    obstacle: Callable[[Any, ModelSettings], str | None] = lambda config, model: None


def has_v1_runner(config: Any) -> bool:
    """Whether this release still has that model runner, as 0.32 does. Its CPU build runs no other."""
    return hasattr(config, "use_v2_model_runner")


def uses_v1_runner(config: Any) -> bool:
    return has_v1_runner(config) and not config.use_v2_model_runner


def _hears(config: Any) -> bool:
    return bool(config.model_config.is_encoder_decoder)


def _reads(config: Any) -> bool:
    return not _hears(config)


def _generates(config: Any) -> bool:
    model = config.model_config
    return model.runner_type == "generate" and not model.is_diffusion and _reads(config)


def _takes_grammars(config: Any) -> bool:
    return _generates(config) and not config.model_config.skip_tokenizer_init


def _on_cpu(config: Any) -> bool:
    return bool(config.device_config.device_type == "cpu")


def _front_end_option(config: Any, model: ModelSettings) -> str | None:
    arguments = engine_arguments(model)
    names = ("enable_log_requests", "otlp_traces_endpoint")
    given = [name for name in names if arguments.get(name)]
    given += [] if arguments["disable_log_stats"] else ["disable_log_stats: false"]
    return f"'vllm.{given[0]}' needs vLLM's own front end." if given else None


def _foreign_extension(config: Any, model: ModelSettings) -> str | None:
    name = config.parallel_config.worker_extension_cls
    if name == WORKER_EXTENSION or (name and issubclass(resolve_name(name), resolve_name(WORKER_EXTENSION))):
        return None
    return f"'vllm.worker_extension_cls' is not a subclass of {WORKER_EXTENSION}."


def _cannot_reload(config: Any, model: ModelSettings) -> str | None:
    if config.speculative_config and "ngram" not in config.speculative_config.method:
        return "A draft model's weights would be left out."
    return _foreign_extension(config, model)


def _v1_speculation(config: Any, model: ModelSettings) -> str | None:
    if uses_v1_runner(config) and config.speculative_config:
        return "vLLM's V1 model runner takes no logits processor beside speculative decoding."
    return None


def _causal_attention(config: Any, model: ModelSettings) -> str | None:
    if _on_cpu(config) and config.model_config.is_mm_prefix_lm:
        return "This model's image tokens attend to each other, which vLLM's CPU build does not compute."
    return None


HOOKS = {
    "vllm_head_start": Hook(
        "A replica starts more slowly.",
        (
            "vllm.v1.engine.utils:get_mp_context",
            "vllm.model_executor.models.registry:_run_in_subprocess fn",
            *(f"vllm.utils.system_utils:{name}_is_initialized" for name in ("cuda", "xpu")),
            "vllm.utils.system_utils:in_wsl",
        ),
    ),
    "vllm_start_log": Hook(
        "A failed start names its cause only in the log.",
        ("vllm.logger:DEFAULT_LOGGING_CONFIG", "vllm.config:VllmConfig logging_config"),
    ),
    "vllm_steps": Hook(
        "Each token takes more of the replica's CPU.",
        (
            "vllm.v1.engine.core_client:AsyncMPClient.get_output_async",
            "vllm.v1.engine.core_client:AsyncMPClient.add_request_async request",
            "vllm.v1.engine.core_client:AsyncMPClient.abort_requests_async request_ids",
            "vllm.v1.engine.input_processor:InputProcessor.process_inputs supported_tasks lora_request",
            "vllm.v1.engine.async_llm:AsyncLLM.get_num_unfinished_requests",
            "vllm.renderers:BaseRenderer.get_eos_token_id",
            "vllm.v1.engine:EngineCoreOutputs outputs scheduler_stats",
            "vllm.v1.engine:EngineCoreOutput request_id new_token_ids finish_reason prefill_stats",
            "vllm.v1.engine:EngineCoreOutput new_prompt_logprobs_tensors",
        ),
        _reads,
        _front_end_option,
    ),
    "vllm_prefill_limit": Hook(
        "A batch's long prompt can delay live requests by a whole step.",
        (*_SCHEDULER, "vllm.config:SchedulerConfig.long_prefill_token_threshold"),
        _generates,
    ),
    "vllm_grammars": Hook(
        "A constraint is compiled anew for each request, and ends only at the tokenizer's own end token.",
        (
            *_SCHEDULER,
            "vllm.v1.structured_output.backend_types:StructuredOutputGrammar",
            "vllm.v1.structured_output.backend_types:StructuredOutputBackend.compile_grammar grammar_spec",
        ),
        _takes_grammars,
    ),
    "vllm_resume_constraints": Hook(
        "A reply with a constraint cannot be continued on this replica.",
        (*_SCHEDULER, "vllm.v1.structured_output.request:StructuredOutputRequest._grammar"),
        _takes_grammars,
    ),
    "vllm_resume_penalties": Hook(
        "A reply with frequency_penalty, presence_penalty or bad_words cannot be continued on this replica.",
        (*_SCHEDULER, "vllm.v1.core.sched.output:NewRequestData prompt_token_ids prefill_token_ids"),
        _generates,
        _v1_speculation,
    ),
    "vllm_bad_words": Hook(
        "bad_words is refused.", ("vllm:SamplingParams._bad_words_token_ids",), _generates
    ),
    "vllm_images": Hook(
        "Images are refused.",
        (
            "vllm.renderers:BaseRenderer.process_for_engine_async prompt arrival_time skip_mm_cache",
            "vllm.multimodal.inputs:PlaceholderRange offset length is_embed",
            "vllm.multimodal.inputs:PlaceholderRange.get_num_embeds",
        ),
        lambda config: config.model_config.is_multimodal_model and _reads(config),
        _causal_attention,
    ),
    "vllm_audio": Hook(
        "A speech model cannot start.",
        (
            "vllm.renderers:BaseRenderer.render_cmpl_async prompts skip_mm_cache",
            "vllm.inputs.engine:build_enc_dec_input",
        ),
        _hears,
    ),
    "vllm_adapters": Hook("Adapters are refused.", (), lambda config: config.lora_config, _foreign_extension),
    "vllm_input_embeddings": Hook("The mean of input embeddings is refused.", (), _reads, _foreign_extension),
    "vllm_reload": Hook(
        "When host memory is short, a replica is stopped instead of sleeping without its weights.",
        ("vllm.v1.worker.gpu_worker:Worker.reload_weights",),
        lambda config: config.model_config.enable_sleep_mode,
        _cannot_reload,
    ),
    # The rest are for releases that have the V1 model runner.
    "vllm_cache_groups": Hook(
        "The KV cache's size is unknown, so vLLM may be given more than it holds, and preempt.",
        ("vllm.v1.engine.core:EngineCore.get_kv_cache_group_metadata",),
        lambda config: _missing("vllm.v1.engine.async_llm:AsyncLLM.get_kv_cache_group_metadata"),
    ),
    "vllm_listed_logprobs": Hook("logprob_token_ids is refused.", (), uses_v1_runner, _foreign_extension),
    "vllm_cpu_worker": Hook(
        "Seeds and adapters are refused, and a model with speculative decoding does not start.",
        applies=lambda config: has_v1_runner(config) and _on_cpu(config),
        obstacle=lambda config, model: "'vllm.worker_cls' is set." if model.vllm.get("worker_cls") else None,
    ),
}


class Hooks:
    """Those of one engine. A hook that does not apply to its model is neither on nor lost."""

    def __init__(self) -> None:
        self.on: set[str] = set()
        self.lost: dict[str, str] = {}  # why, by name

    def choose(self, config: Any, model: ModelSettings) -> None:
        for name, hook in HOOKS.items():
            if name in self.lost or not hook.applies(config):
                continue
            if reason := misfit(name) or hook.obstacle(config, model):
                self.lose(name, reason)
            elif name not in SPEED_HOOKS or use_speed_hook(name, hook.effect):
                self.on.add(name)

    def lose(self, name: str, reason: str) -> None:
        self.on.discard(name)
        self.lost[name] = reason
        note_lost_hook(name, HOOKS[name].effect, reason)

    def require(self, name: str, param: str) -> None:
        """Refuse the request's `param` if the hook is lost."""
        if reason := self.lost.get(name):
            raise InvalidRequest(f"{HOOKS[name].effect} {reason}", param)


async def cache_groups(llm: Any) -> list[dict[str, Any]]:
    return list(await llm.engine_core.call_utility_async("get_kv_cache_group_metadata"))


def misfit(name: str) -> str | None:
    """Why the installed vLLM cannot take the hook, if the names alone show it. Imports vLLM."""
    return next(filter(None, map(_missing, HOOKS[name].needs)), None)


def _missing(need: str) -> str | None:
    target, *parameters = need.split()
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError):
        return f"This vLLM has no {target}."
    absent = [name for name in parameters if name not in inspect.signature(found).parameters]
    return f"This vLLM's {target} takes no '{absent[0]}'." if absent else None
