"""The hooks in vLLM's scheduler, which runs in the engine core. A request's `extra_args` calls on them.

A migrated request arrives with its delivered ids at the end of its prompt. That is enough for the
model and for the repetition penalty. The grammar, and the rules that look only at output, need more.
"""

import logging
from collections.abc import Collection
from concurrent.futures import Future
from copy import copy
from pkgutil import resolve_name
from typing import Any

from serve_app.engines.vllm.hooks import uses_v1_runner
from serve_app.engines.vllm.hooks.start_log import QUOTING_LOGGERS

logger = logging.getLogger("forebay")

REPLAYED = "forebay_replayed"
"""How many of the prompt's last ids the grammar must be given."""
PENALISED = "forebay_penalised"
"""How many of them the penalties and the bad words must count as output."""
STEP_TOKENS = "forebay_step_tokens"
"""`Request.prefill_step_tokens`."""
_HOOKS = frozenset(
    {"vllm_grammars", "vllm_resume_constraints", "vllm_resume_penalties", "vllm_prefill_limit"}
)
_CHOSEN, _OWN_GRAMMARS = "forebay_scheduler", "forebay_grammars"


def install_scheduler(config: Any, hooks: Collection[str]) -> None:
    """Put the hooks over the scheduler that vLLM chose: async on a GPU, and its own for some models."""
    if _HOOKS.isdisjoint(hooks):
        return
    chosen = config.scheduler_config.get_scheduler_cls()
    # Only the config reaches the engine core's process.
    config.additional_config[_CHOSEN] = f"{chosen.__module__}.{chosen.__qualname__}"
    config.additional_config[_OWN_GRAMMARS] = "vllm_grammars" in hooks
    config.scheduler_config.scheduler_cls = f"{__name__}.{hooked_scheduler.__name__}"
    if "vllm_resume_penalties" in hooks and uses_v1_runner(config):
        theirs = config.model_config.logits_processors or []
        config.model_config.logits_processors = [*theirs, f"{__package__}.v1_sampler:DeliveredPenalties"]


def hooked_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    chosen = resolve_name(vllm_config.additional_config[_CHOSEN])
    # Such a class may answer with a subclass of its own, as the prefix LM's does when scheduling is async.
    chosen = type(chosen.__new__(chosen, vllm_config=vllm_config))
    scheduler = type(f"Hooked{chosen.__name__}", (_Hooked, chosen), {})(vllm_config=vllm_config, **arguments)
    for name in QUOTING_LOGGERS:
        logging.getLogger(name).disabled = True
    if vllm_config.additional_config[_OWN_GRAMMARS]:
        try:
            from serve_app.engines.vllm.hooks.grammar import install_backend

            install_backend(scheduler.structured_output_manager, vllm_config)
        except Exception as error:
            logger.warning("Could not install the constraint backend, so its trial will fail: %r", error)
    return scheduler


def penalised_count(params: Any) -> int:
    return _extra(params, PENALISED)


def _extra(params: Any, name: str) -> int:
    return int(params.extra_args.get(name, 0)) if params and params.extra_args else 0


class _Hooked:
    """For a request that calls on no hook, it reads nothing but the sampling parameters."""

    def __init__(self: Any, *, vllm_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, **arguments)  # type: ignore[call-arg]
        self._slowed: dict[str, int] = {}  # tokens a step, by request id
        self._configured_threshold = getattr(vllm_config.scheduler_config, "long_prefill_token_threshold", 0)
        self._v2_runner = not uses_v1_runner(vllm_config)

    def add_request(self: Any, request: Any) -> None:
        if count := _extra(request.sampling_params, REPLAYED):
            # vLLM holds a request back until this future is done. The pool starts its work in
            # order, so the compilation that the replay waits for is already under way.
            constraint = request.structured_output_request
            constraint.grammar = self.structured_output_manager.executor.submit(
                _replay, constraint._grammar, request.request_id, list(request.prompt_token_ids[-count:])
            )
        if step_tokens := _extra(request.sampling_params, STEP_TOKENS):
            self._slowed[request.request_id] = step_tokens
        super().add_request(request)  # type: ignore[misc]

    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._slowed and self.scheduler_config.enable_chunked_prefill:
            self.scheduler_config.long_prefill_token_threshold = self._threshold()
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for new_request in output.scheduled_new_reqs if self._v2_runner else ():
            if count := penalised_count(new_request.sampling_params):
                _present_as_preempted(new_request, count)
        return output

    def _threshold(self: Any) -> int:
        """vLLM has one limit for all prompts, so it is lowered only while no other prompt is pending."""
        pending = {
            id: each
            for id, each in self.requests.items()
            if each.num_computed_tokens < each.num_prompt_tokens
        }
        self._slowed = {id: tokens for id, tokens in self._slowed.items() if id in pending}
        if not self._slowed or len(self._slowed) < len(pending):
            return int(self._configured_threshold)
        # The limit applies to a speculative step too, and some models cut a prompt only at a multiple.
        least = 1 + self.num_spec_tokens + getattr(self, "prefill_chunk_alignment", 0)
        share = max(max(self._slowed.values()) // len(pending), least)
        if not (
            self.scheduler_config.disable_chunked_mm_input or self.vllm_config.model_config.is_mm_prefix_lm
        ):
            return int(share)
        # An image's tokens attend to each other, so a step that reaches one must have room for all of it.
        for request in pending.values():
            done = request.num_computed_tokens
            for span in (feature.mm_position for feature in request.mm_features):
                # Before its first step, a hit in the prefix cache may take a request to any of its images.
                if done < span.offset + span.length and (not done or span.offset < done + share + least):
                    share = max(share, span.length + least)
        return int(share)


def _replay(compiling: Any, request_id: str, delivered_ids: list[int]) -> Any:
    grammar = compiling.result() if isinstance(compiling, Future) else compiling
    if not grammar.accept_tokens(request_id, delivered_ids):
        raise ValueError("The output so far does not fit the constraint.")
    return grammar


def _present_as_preempted(new_request: Any, count: int) -> None:
    """The V2 runner counts whatever it prefills beyond the prompt as output, as after a preemption."""
    new_request.prompt_token_ids = new_request.prompt_token_ids[:-count]
    # The runner measures both lengths from the prompt's end. The scheduler keeps its own copy.
    params = new_request.sampling_params = copy(new_request.sampling_params)
    params.max_tokens += count
    if params.min_tokens:
        params.min_tokens += count
