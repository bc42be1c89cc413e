"""What is kept of each request: its count, and where asked for, a line in the access log and a trace."""

import asyncio
import time
from collections.abc import Callable, Mapping
from secrets import token_hex

from starlette.types import Scope

from serve_app.config.live import LiveSettings
from serve_app.core.trail import FinishedRequest, Trail
from serve_app.metrics.access_log import AccessLog
from serve_app.metrics.recorder import Recorder
from serve_app.metrics.traces import open_traces

_TRACE_HEADERS = (b"traceparent", b"tracestate")
_CLIENT_ID_CHARS = 200


class Records:
    def __init__(self, live: Callable[[], LiveSettings], recorder: Recorder) -> None:
        self._live, self._recorder = live, recorder
        self._traces = open_traces()
        self._log: AccessLog | None = None

    def begin(self, method: str, headers: Mapping[bytes, bytes]) -> FinishedRequest | None:
        """A record to fill in, or None while nothing would read it."""
        if self._traces is None and self._live().http.access_log is None:
            return None
        client_id = headers.get(b"x-request-id", b"")[:_CLIENT_ID_CHARS].decode("latin-1") or None
        return FinishedRequest(f"req_{token_hex(12)}", client_id, method, time.time(), Trail())

    def end(self, scope: Scope, route: str, status: int, request: FinishedRequest | None) -> None:
        state = scope["state"]
        by_status = "ok" if status < 400 else "invalid_request" if status < 500 else "internal_error"
        outcome = state.get("outcome", by_status)
        self._recorder.requests.labels(state.get("model", "none"), route, outcome).inc()
        if request is None:
            return
        request.key_name, request.model = state.get("key_name"), state.get("model")
        # nginx's number for a client that left before any status was sent.
        request.route, request.status, request.outcome = route, status or 499, outcome
        request.end_s = time.time()
        if log := self._open_log():
            log.write(request)
        if self._traces is not None:
            parent = {
                name.decode(): value.decode("latin-1")
                for name, value in scope["headers"]
                if name in _TRACE_HEADERS
            }
            self._traces.write(request, parent)

    async def close(self) -> None:
        """Write out what is pending."""
        for sink in (self._log, self._traces):
            if sink is not None:
                await asyncio.to_thread(sink.close)
        self._log = None

    def _open_log(self) -> AccessLog | None:
        path = self._live().http.access_log
        if self._log is not None and self._log.path != path:
            asyncio.get_running_loop().run_in_executor(None, self._log.close)
            self._log = None
        if self._log is None and path is not None:
            self._log = AccessLog(path)
        return self._log
