"""OpenTelemetry traces, made from a request's trail when it ends. They hold no prompt and no key."""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from serve_app.core.errors import StartFailed
from serve_app.core.trail import FinishedRequest

_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/v1/embeddings", "/embedding"), "embeddings"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/score"), "rerank"),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), "transcription"),
}


def open_traces() -> "Traces | None":
    """None unless the standard variables name an exporter or an OTLP endpoint."""

    def variable(*names: str) -> str:
        return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")

    endpoint = variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    wanted = variable("TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if wanted == "none" or variable("SDK_DISABLED") == "true":
        return None
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "grpc"
    installed = entry_points(group="opentelemetry_traces_exporter")
    exporters = []
    for name in map(str.strip, wanted.split(",")):
        if name == "otlp" and protocol not in _OTLP:
            raise StartFailed(f"OTEL_EXPORTER_OTLP_PROTOCOL is '{protocol}'. Use grpc or http/protobuf.")
        if (name := _OTLP[protocol] if name == "otlp" else name) not in installed.names:
            raise StartFailed(
                f"OTEL_TRACES_EXPORTER names '{name}', which is not installed. "
                f"Install its package, or choose from: {', '.join(sorted(installed.names))}."
            )
        exporters.append(installed[name].load()())
    return Traces(exporters)


class Traces:
    """The SDK is imported only when tracing is on. It exports in batches, from a thread."""

    def __init__(self, exporters: list[Any]) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "forebay"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("forebay")

    def write(self, request: FinishedRequest, headers: Mapping[str, str]) -> None:
        """One span for the request, under the caller's, with one for its wait and one for each replica."""
        from opentelemetry import propagate, trace

        trail, attributes = request.trail, _attributes(request)
        name = f"{request.method} {request.route}"
        if operation := attributes.get("gen_ai.operation.name"):
            name = f"{operation} {request.model}"
        caller, start_span = propagate.extract(headers), self._tracer.start_span
        span = start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=_ns(request.start_s))
        if request.outcome != "ok" and not 400 <= request.status < 500:
            span.set_status(trace.StatusCode.ERROR)

        def child(name: str, start_s: float, end_s: float, attributes: dict[str, str]) -> None:
            inside = trace.set_span_in_context(span)
            start_span(name, inside, attributes=attributes, start_time=_ns(start_s)).end(_ns(end_s))

        if trail.attempts:
            first_s = min(attempt.start_s for attempt in trail.attempts)
            child("queue", max(first_s - trail.queue_s, min(request.start_s, first_s)), first_s, {})
        for attempt in trail.attempts:
            about = {"forebay.replica": attempt.replica_id, "forebay.outcome": attempt.outcome}
            child("replica", attempt.start_s, attempt.end_s, about)
        span.end(_ns(request.end_s))

    def close(self) -> None:
        """Blocks until the pending spans are sent."""
        self._provider.shutdown()


def _attributes(request: FinishedRequest) -> dict[str, Any]:
    trail = request.trail
    attributes: dict[str, Any] = {
        "http.request.method": request.method,
        "http.route": request.route,
        "http.response.status_code": request.status,
        "error.type": None if request.outcome == "ok" else request.outcome,
        "forebay.request.id": request.id,
        "forebay.request.x_request_id": request.client_id,
        "forebay.key": request.key_name,
    }
    if request.model and trail.attempts:
        attributes |= {
            "gen_ai.operation.name": _OPERATIONS.get(request.route, "text_completion"),
            "gen_ai.provider.name": "forebay",
            "gen_ai.request.model": request.model,
            "gen_ai.response.model": request.model,
            "gen_ai.usage.input_tokens": trail.prompt_tokens,
            "gen_ai.usage.output_tokens": trail.generated_tokens,
            "forebay.migrations": trail.migrations,
        }
    if trail.first_token_s:
        attributes["gen_ai.response.time_to_first_chunk"] = trail.first_token_s - request.start_s
    return {name: value for name, value in attributes.items() if value is not None}


def _ns(unix_s: float) -> int:
    return round(unix_s * 1e9)
