"""Reply events as a response's numbered events. The same deltas always give the same events, ids and all."""

import time
from collections.abc import Mapping
from typing import Any

from serve_app.core.errors import ForebayError
from serve_app.gateway.api.openai.responses.tools import Callee, custom_input
from serve_app.gateway.frontend.reply import Block, BlockDelta, BlockStart, ReplyEnd, ReplyReader
from serve_app.gateway.frontend.task import Delta, TokenText

Json = dict[str, Any]

_NO_TEXT = Block(0, "text")


def item_id(prefix: str, response_id: str, index: int | str) -> str:
    """It holds its response's id, so that an item_reference needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def opening_events(response: Json) -> list[Json]:
    second = "response.queued" if response["background"] else "response.in_progress"
    return [
        {"type": kind, "sequence_number": number, "response": response}
        for number, kind in enumerate(("response.created", second))
    ]


class ResponseWriter:
    """Writes what follows the opening events. Nothing that an event holds is changed afterwards."""

    def __init__(
        self, response: Json, reader: ReplyReader, callees: Mapping[str, Callee], *, shows_reasoning: bool
    ) -> None:
        self._response = response
        self._reader = reader
        self._callees = callees
        self._hidden = None if shows_reasoning else "reasoning"
        self._summarised = response["reasoning"]["summary"] not in (None, "none")
        self._count = len(opening_events(response))
        self._events: list[Json] = []
        self._output: list[Json] = []
        self._item: Json = {}
        self._pieces: list[str] = []
        self._unsent_scores: list[TokenText] = []
        self._scores: list[Json] = []

    def write(self, delta: Delta) -> list[Json]:
        self._events = []
        if self._response["status"] == "queued":
            self._response = self._response | {"status": "in_progress"}
            self._emit("in_progress", response=self._response)
        self._unsent_scores += delta.logprobs or ()
        events = self._reader.read(delta)
        for position, event in enumerate(events, 1):
            if isinstance(event, ReplyEnd):
                self._finish(event)
            elif event.block.kind == self._hidden:
                if isinstance(event, BlockDelta):
                    self._unsent_scores = []  # they would spell out the reasoning
            elif isinstance(event, BlockDelta):
                self._grow(event.text)
            elif isinstance(event, BlockStart):
                self._start(event.block)
            else:
                self._end(cut=delta.finish == "length" and position == len(events) - 1)
        return self._events

    def failed(self, error: ForebayError) -> Json:
        open_item = [filled(self._item, "".join(self._pieces), "incomplete")] if self._item else []
        problem = {"code": error.code, "message": str(error)}
        ending = {"status": "failed", "store": False, "error": problem, "output": self._output + open_item}
        self._emit("failed", response=self._response | ending)
        return self._events[-1]

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": self._count, **fields})
        self._count += 1

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _start(self, block: Block) -> None:
        self._item, self._pieces, self._scores = self._new_item(block), [], []
        self._emit("output_item.added", output_index=len(self._output), item=self._item)
        self._emit_part("added", filled(self._item, "", "in_progress", summarised=self._summarised))

    def _new_item(self, block: Block) -> Json:
        def item(prefix: str, kind: str, **fields: Any) -> Json:
            own_id = item_id(prefix, self._response["id"], len(self._output))
            return {"id": own_id, "type": kind, "status": "in_progress", **fields}

        if block.kind == "text":
            return item("msg", "message", role="assistant", content=[])
        if block.kind == "reasoning":
            return item("rs", "reasoning", summary=[], content=[])
        callee = self._callees.get(block.name, Callee(block.name))
        call = {"call_id": item_id("call", self._response["id"], len(self._output)), "name": callee.name}
        call |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.custom:
            return item("ctc", "custom_tool_call", **call, input="")
        return item("fc", "function_call", **call, arguments="")

    def _grow(self, text: str) -> None:
        self._pieces.append(text)
        tokens, self._unsent_scores = self._unsent_scores, []
        match self._item["type"]:
            case "message":
                self._scores += (scores := [_score(token) for token in tokens])
                self._emit_in_item("output_text.delta", content_index=0, delta=text, logprobs=scores)
            case "reasoning" if self._summarised:
                self._emit_in_item("reasoning_summary_text.delta", summary_index=0, delta=text)
            case "reasoning":
                self._emit_in_item("reasoning_text.delta", content_index=0, delta=text)
            case "function_call":
                self._emit_in_item("function_call_arguments.delta", delta=text)

    def _end(self, *, cut: bool) -> None:
        text = "".join(self._pieces)
        item = filled(self._item, text, "incomplete" if cut else "completed", summarised=self._summarised)
        match item["type"]:
            case "message":
                item["content"][0]["logprobs"] = self._scores
                self._emit_in_item("output_text.done", content_index=0, text=text, logprobs=self._scores)
            case "reasoning" if self._summarised:
                self._emit_in_item("reasoning_summary_text.done", summary_index=0, text=text)
            case "reasoning":
                self._emit_in_item("reasoning_text.done", content_index=0, text=text)
            case "function_call":
                self._emit_in_item(
                    "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
                )
            case _:  # its text is known only once the JSON around it is whole
                self._emit_in_item("custom_tool_call_input.delta", delta=item["input"])
                self._emit_in_item("custom_tool_call_input.done", input=item["input"])
        self._emit_part("done", item)
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = {}

    def _emit_part(self, stage: str, item: Json) -> None:
        if item.get("summary"):
            self._emit_in_item(f"reasoning_summary_part.{stage}", summary_index=0, part=item["summary"][0])
        elif "content" in item:
            self._emit_in_item(f"content_part.{stage}", content_index=0, part=item["content"][0])

    def _finish(self, end: ReplyEnd) -> None:
        cut = end.cause == "length"
        if not self._output:  # clients read output[0] without looking
            self._start(_NO_TEXT)
            self._end(cut=cut)
        ending = {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": end.prompt_tokens,
                "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": end.output_tokens,
                "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
                "total_tokens": end.prompt_tokens + end.output_tokens,
            },
        }
        self._emit("incomplete" if cut else "completed", response=self._response | ending)


def filled(item: Json, text: str, status: str, *, summarised: bool = False) -> Json:
    """An item as it was added, with the text of its deltas."""
    item = item | {"status": status}
    match item["type"]:
        case "message":
            return item | {
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
            }
        case "reasoning":
            summary = [{"type": "summary_text", "text": text}] if summarised else []
            return item | {"content": [{"type": "reasoning_text", "text": text}], "summary": summary}
        case "function_call":
            return item | {"arguments": text or ("{}" if status == "completed" else "")}
    return item | {"input": custom_input(text)}


def _score(token: TokenText) -> Json:
    def fields(token: TokenText) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.raw)}

    return fields(token) | {"top_logprobs": [fields(other) for other in token.top]}
