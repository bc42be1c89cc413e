"""Completions streamed in the background while a test disturbs the server."""

import json
import threading
from contextlib import suppress

import httpx

from tests.support.server import wait_for


class Stream(threading.Thread):
    def __init__(self, client, prompt, route="/v1/completions", **body):
        super().__init__(daemon=True)
        self._http, self._route = client.http, route
        prompting = (
            {"messages": [{"role": "user", "content": prompt}]} if "chat" in route else {"prompt": prompt}
        )
        self._body = {**prompting, "stream": True, "stream_options": {"include_usage": True}, **body}
        self.text, self.usage, self.done, self.leave = "", None, False, False
        self.start()

    def run(self):
        with suppress(httpx.TransportError), self._http.stream("POST", self._route, json=self._body) as reply:
            for line in reply.iter_lines():
                if self.leave:
                    return
                self.done = line == "data: [DONE]" or self.done
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    self.usage = chunk.get("usage") or self.usage
                    for choice in chunk.get("choices", []):
                        self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""


def start_streams(client, count, **body):
    """Streams that have all had their first token."""
    streams = [Stream(client, f"stream {number}", **body) for number in range(count)]
    wait_for(lambda: all(stream.text for stream in streams))
    return streams


def finish(streams):
    for stream in streams:
        stream.join(400)
    assert all(stream.done and stream.usage for stream in streams)
    return [(stream.text, stream.usage) for stream in streams]


def leave(streams):
    for stream in streams:
        stream.leave = True
