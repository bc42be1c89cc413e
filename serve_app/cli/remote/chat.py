"""`forebay chat`."""

import json
import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from serve_app.cli.remote.output import harmless, print_json
from serve_app.cli.remote.server import LOCAL_URL, ApiKey, Json, Server, Url, message_of
from serve_app.core.errors import ForebayError

_PATH = "/v1/chat/completions"


def chat(
    message: Annotated[
        list[str] | None, Argument(help="With none, it reads a pipe, or keeps asking.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help="By default, the first that you may use.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    url: Url = LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Talk to a model on a running server."""
    server = Server(url, api_key, timeout_s=None)  # a model's start can take minutes
    messages = [{"role": "system", "content": system}] if system else []
    body = {
        "model": model or _first_model(server),
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    if not message and sys.stdin.isatty():
        print(
            f"Talking to {harmless(str(body['model']))}. Ctrl-C stops a reply, and Ctrl-D ends.",
            file=sys.stderr,
        )
        _converse(server, body, as_json)
    elif text := " ".join(message or ()) or sys.stdin.read().strip():
        _turn(server, body, text, as_json)
    else:
        raise ForebayError("Give a message, as an argument or through a pipe.")


def _first_model(server: Server) -> str:
    for model in server.call("GET", "/v1/models")["data"]:
        if model["task"] == "generate":
            return str(model["id"])
    raise ForebayError("This key may use no model that generates text.")


def _converse(server: Server, body: dict[str, Any], as_json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401, gives `input` editing and a history
    with suppress(EOFError):
        while True:
            if text := input("> ").strip():
                try:
                    _turn(server, body, text, as_json)
                except KeyboardInterrupt:
                    print("[stopped]", file=sys.stderr)
                except ForebayError as error:
                    print(f"forebay: {harmless(str(error))}", file=sys.stderr)


def _turn(server: Server, body: dict[str, Any], text: str, as_json: bool) -> None:
    """The conversation keeps what the screen shows: a reply as far as it came, and no refused message."""
    question, pieces = {"role": "user", "content": text}, list[str]()
    request = body | {"messages": [*body["messages"], question]}
    try:
        if as_json:
            print_json(reply := server.call("POST", _PATH, request))
            pieces.append(reply["choices"][0]["message"]["content"] or "")
        else:
            _stream(server, request, pieces)
    finally:
        if pieces:
            body["messages"] += [question, {"role": "assistant", "content": "".join(pieces)}]


def _stream(server: Server, request: dict[str, Any], pieces: list[str]) -> None:
    """Only the answer goes to standard output."""
    finish = None
    with server.open("POST", _PATH, request | {"stream": True}) as reply:
        try:
            for line in reply:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise ForebayError(message_of(chunk))
                for choice in chunk["choices"]:
                    finish, delta = choice.get("finish_reason") or finish, choice["delta"]
                    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    print(harmless(thought), end="", file=sys.stderr, flush=True)
                    if text := delta.get("content"):
                        pieces.append(text)
                        print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
        finally:
            print(flush=True)
    if finish is None:
        raise ForebayError("The connection ended before the reply did.")
    if finish == "length":
        print("[cut at --max-tokens, or at the end of the context]", file=sys.stderr)
