"""vLLM's engine core, read a step at a time.

`AsyncLLM` wakes a task and builds several objects for each stream at each step. Work with no images
goes around that. `AsyncLLM` still gets each step while it has requests of its own.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from secrets import token_hex
from typing import Any

from serve_app.core.engine import Cancel, Listener
from serve_app.core.errors import EngineDied, InvalidRequest, TransientFailure
from serve_app.core.events import Event, Logprob, Result, Vector
from serve_app.core.request import Request, Work
from serve_app.engines.vllm.outputs import DIED, Progress, logprob_of

_RANGE_CHECK = "BaseRenderer.validate_token_ids"


@dataclass(slots=True)
class _Open:
    work: Work
    listener: Listener
    plain: bool = False  # from now on, token ids are all that its outputs carry
    first: bool = True


class Steps:
    """Make it before `AsyncLLM`'s first request, which starts the task that asks for steps."""

    def __init__(self, llm: Any, supported_tasks: tuple[str, ...], progress: Progress) -> None:
        self.reading = False
        self._llm, self._core, self._supported_tasks = llm, llm.engine_core, supported_tasks
        self._progress = progress
        self._open: dict[str, _Open] = {}
        self._sending: set[asyncio.Task[None]] = set()
        # A connector's store may know a request by its id, and serve several replicas.
        self._ids = map(f"{token_hex(6)}-{{}}".format, count())
        # vLLM asks the tokenizer again for each request, which is a sixth of the request's cost here.
        llm.renderer.get_eos_token_id = cache(llm.renderer.get_eos_token_id)
        # `check_request` has looked at every id. Some models' renderers check more than their range.
        if getattr(getattr(llm.renderer, "validate_token_ids", None), "__qualname__", "") == _RANGE_CHECK:
            llm.renderer.validate_token_ids = lambda *args, **options: None
        self._next_step, self._core.get_output_async = self._core.get_output_async, self._step_for_vllm

    @property
    def holds_work(self) -> bool:
        return bool(self._open)

    def add(self, work: Work, listener: Listener, prompt: Any, params: Any, lora_request: Any) -> Cancel:
        request_id = next(self._ids)
        request = self._llm.input_processor.process_inputs(
            request_id, prompt, params, supported_tasks=self._supported_tasks, lora_request=lora_request
        )
        request.external_req_id = request_id
        self._open[request_id] = _Open(work, listener)
        self._send(self._core.add_request_async(request), request_id)
        return partial(self._abort, request_id)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].listener.fail(EngineDied(DIED))

    def _abort(self, request_id: str) -> None:
        if self._open.pop(request_id, None):
            self._send(self._core.abort_requests_async([request_id]), request_id)

    def _send(self, sending: Coroutine[Any, Any, None], request_id: str) -> None:
        """Tasks start in order, so an abort never overtakes its request."""
        self._sending.add(task := asyncio.create_task(sending))
        task.add_done_callback(partial(self._sent, request_id))

    def _sent(self, request_id: str, task: asyncio.Task[None]) -> None:
        self._sending.remove(task)
        if (
            not task.cancelled()
            and (error := task.exception())
            and (request := self._open.pop(request_id, None))
        ):
            failed = TransientFailure(f"vLLM failed with {type(error).__name__}.")
            request.listener.fail(EngineDied(DIED) if self._llm.errored else failed)

    async def _step_for_vllm(self) -> Any:
        self.reading = True
        try:
            while True:
                step = await self._next_step()
                if not (shared := self._llm.get_num_unfinished_requests()):
                    self._progress.record(step.scheduler_stats, has_output=bool(step.outputs))
                self._take(step)
                if shared:
                    return step
        except BaseException:
            self._progress.stopped = True
            self.close()
            raise

    def _take(self, step: Any) -> None:
        find = self._open.get
        for index, output in enumerate(step.outputs):
            if (request := find(output.request_id)) is None:
                continue  # vLLM's own, or aborted while this step ran
            if request.plain and output.finish_reason is None:
                request.listener.take(Event(output.new_token_ids))
                continue
            if output.finish_reason is not None:
                del self._open[output.request_id]
            try:
                result = self._result_of(request, step, index)
            except Exception as error:
                self._abort(output.request_id)
                request.listener.fail(error)
            else:
                request.listener.take(result)

    def _result_of(self, request: _Open, step: Any, index: int) -> Result:
        work, output = request.work, step.outputs[index]
        if (error := getattr(output, "error", None)) and error.code == "validation_error":
            raise InvalidRequest(error.message)
        finish = (
            None
            if output.finish_reason is None
            else self._progress.finish_of(str(output.finish_reason), work)
        )
        if not isinstance(work, Request):
            return Vector(output.pooling_output.reshape(-1).tolist())
        event, sampling = Event(output.new_token_ids, finish), work.sampling
        if sampling.logprobs is not None:
            # vLLM 0.32 has a table for each request, and later releases one for the step.
            table = (
                output.new_logprobs
                if hasattr(output, "new_logprobs")
                else step.packed_logprobs.slice_request(index)
            )
            event.logprobs = _logprobs(table, sampling.logprobs, len(sampling.logprob_token_ids))
        if request.first and not work.delivered_ids:
            event.cached_tokens = output.prefill_stats.num_cached_tokens if output.prefill_stats else 0
            if sampling.prompt_logprobs is not None:
                event.prompt_logprobs = _logprobs(
                    output.new_prompt_logprobs_tensors, sampling.prompt_logprobs
                )
        request.first, request.plain = False, sampling.logprobs is None
        return event


def _logprobs(table: Any, alternatives: int, listed: int = 0) -> list[Logprob]:
    """A row has the token itself and then its alternatives, as many as anyone in the batch asked for."""
    if table is None:
        return []
    ids, logprobs = (columns[:, : (listed or alternatives) + 1].tolist() for columns in table[:2])
    return [
        logprob_of(dict(zip(*row, strict=True)), rank, None if listed else alternatives)
        for rank, *row in zip(table[2].tolist(), ids, logprobs, strict=True)
    ]
