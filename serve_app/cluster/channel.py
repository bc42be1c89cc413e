"""The token channel: reports from replicas to a gateway, over ZeroMQ.

A message is the gateway's secret, then one msgpack `Report`.
"""

import asyncio
import hmac
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from serve_app.cluster.precedence import not_giving_way
from serve_app.protocol.heartbeats import Contact
from serve_app.protocol.messages import Report

_SECRET_BYTES = 32
_MAX_MESSAGE_BYTES = 256 * 2**20
_MAX_PENDING_MESSAGES = 2000
_READS_PER_TURN = 64

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Report).decode


class Inlet:
    """The gateway's end."""

    def __init__(self, gateway_id: str, host: str) -> None:
        self._socket = _open(zmq.PULL)
        self._socket.ipv6 = ":" in host
        self._socket.maxmsgsize = _MAX_MESSAGE_BYTES
        self._socket.rcvhwm = _MAX_PENDING_MESSAGES
        self._socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.contact = Contact(gateway_id, address, secrets.token_bytes(_SECRET_BYTES))

    def listen(self, hear: Callable[[Report], None]) -> None:
        self._hear, self._loop = hear, asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._read()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger=0)

    def _read(self) -> None:
        # ZeroMQ signals once for any number of messages, so reading may stop only at an empty socket.
        emptied = self._socket.closed
        try:
            for _ in range(0 if emptied else _READS_PER_TURN):
                message = self._socket.recv(zmq.NOBLOCK)
                if hmac.compare_digest(message[:_SECRET_BYTES], self.contact.secret):
                    self._hear(_decode(message[_SECRET_BYTES:]))
        except zmq.Again:
            emptied = True
        finally:
            if not emptied:
                self._loop.call_soon(self._read)


class Outlet:
    """A replica's end, for one gateway."""

    def __init__(self, contact: Contact) -> None:
        self._secret = contact.secret
        self._socket = _open(zmq.PUSH)
        self._socket.ipv6 = "[" in contact.address
        self._socket.sndhwm = _MAX_PENDING_MESSAGES
        self._socket.connect(contact.address)

    def send(self, report: Report) -> None:
        try:
            self._socket.send(self._secret + _encode(report), zmq.NOBLOCK)
        except zmq.Again:
            return  # the gateway sees the gap in the serial numbers, and resumes its streams

    def close(self) -> None:
        self._socket.close(linger=0)


def _open(kind: int) -> Any:  # mypy cannot read pyzmq's types for socket options
    with not_giving_way():  # the first socket starts ZeroMQ's threads
        return zmq.Context.instance().socket(kind)
