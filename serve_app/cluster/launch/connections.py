"""The limits on connections, for both of Ray Serve's proxies. Neither times out a silent client itself."""

import os
import resource
from dataclasses import dataclass

from serve_app.core.errors import ConfigError

_MOST_CONNECTIONS = 32768
_HEADER_TIMEOUT_S = 10
_SILENCE_S = 20
_OTHER_FILES = 128


@dataclass(frozen=True)
class ConnectionLimits:
    max_connections: int
    header_timeout_s: int


def connection_limits() -> ConnectionLimits:
    """Reads the variables, and lets this process and its children open as many files as they may."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    except (ValueError, OSError):  # macOS names a limit that it does not grant
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = (most_files - _OTHER_FILES) * 2 // 5  # HAProxy counts 2.5 files for a connection
    wanted = _whole_number("FOREBAY_MAX_CONNECTIONS", min(possible, _MOST_CONNECTIONS))
    if wanted > possible:
        raise ConfigError(
            f"FOREBAY_MAX_CONNECTIONS is {wanted}, and the limit of {most_files} open files allows "
            f"{possible}. Lower it, or raise `ulimit -Hn`."
        )
    return ConnectionLimits(wanted, _whole_number("FOREBAY_HEADER_TIMEOUT_S", _HEADER_TIMEOUT_S))


def haproxy_balance(header_timeout_s: int = _HEADER_TIMEOUT_S, silence_s: int = _SILENCE_S) -> str:
    """The value of `RAY_SERVE_HAPROXY_BALANCE_ALGORITHM` that also carries what Ray has no setting for.

    Ray writes this value, as it is, at the end of HAProxy's `defaults`.
    """
    lines = (
        "leastconn",
        f"timeout http-request {header_timeout_s}s",
        # A client that connected ahead of need would take the 408 for its first reply.
        "option http-ignore-probes",
        # Once it has spliced a body that came after its headers, HAProxy 2.8 does not see the client hang up.
        "no option splice-request",
        # A gateway whose node has vanished closes nothing. The kernel answers these probes, so a gateway
        # that is only slow is safe. `tcp-ut` ends a connection whose probes or data go unanswered.
        "option srvtcpka",
        f"srvtcpka-idle {max(silence_s // 4, 1)}s",
        f"srvtcpka-intvl {max(silence_s // 4, 1)}s",
        f"default-server tcp-ut {silence_s}s",
    )
    return "\n    ".join(lines)


def _whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or not int(text):
        raise ConfigError(f"{variable} must be a whole number above 0, not {text!r}.")
    return int(text)
