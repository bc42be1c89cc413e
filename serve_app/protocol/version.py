"""The version of the messages between processes. Two processes talk only if theirs is the same.

It is a hash of the messages' shapes, so a change to one cannot be forgotten.
"""

import hashlib
from typing import Any

from msgspec import Struct
from msgspec.inspect import multi_type_info

from serve_app.policy.allowance import Entry, Verdict
from serve_app.protocol.heartbeats import GatewayHeartbeat, Summary
from serve_app.protocol.hosts import HostHeartbeat, HostReply
from serve_app.protocol.messages import Assignment, Cancellation, Report

_MEANING = 1  # raise it when a message keeps its shape and changes its meaning


def version_of(*messages: Any) -> str:
    return hashlib.sha256(repr((_MEANING, _shape(multi_type_info(messages)))).encode()).hexdigest()[:12]


def _shape(part: Any) -> Any:
    if isinstance(part, tuple):
        return [_shape(each) for each in part]
    if isinstance(part, Struct):  # one of msgspec's descriptions
        names = [name for name in part.__struct_fields__ if not name.startswith("default")]
        return type(part).__name__, [_shape(getattr(part, name)) for name in names]
    return part


VERSION = version_of(
    Assignment, Cancellation, Report, GatewayHeartbeat, Summary, HostHeartbeat, HostReply, Entry, Verdict
)
