"""Reading API keys from their variable and their file. No message quotes a line: it may be a secret."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from serve_app.config.base import suggest
from serve_app.config.live import DEFAULT_SHARE, LiveSettings
from serve_app.core.errors import ConfigError
from serve_app.core.request import ANONYMOUS

KEYS_VARIABLE = "FOREBAY_API_KEYS"
FILE_VARIABLE = "FOREBAY_API_KEYS_FILE"
MIN_SECRET_CHARS = 16

_MAKE_ONE = "`openssl rand -hex 24` makes a good secret."
_NAME = r"""(?P<q>["']?)(?P<name>[\w.@-]{1,64})(?P=q)"""
_SECRET = r"""(?P<quote>["']?)(?P<secret>[^\s:"'](?:[^\s,]*[^\s,:"'])?)(?P=quote)"""
_BARE = re.compile(rf"(?!.*:){_SECRET}")
_NAMED = re.compile(rf"{_NAME}\s*:(?P<gap>\s*)(?!//){_SECRET}")
_PAIR = re.compile(rf"(?!.*:){_NAME}\s*[=,;\t]\s*(?![=;]|.*;){_SECRET}")
_HEADER = re.compile(
    r"\W*(key|user)?\W?_?(name|user|id)\W*[:=,;\t]\W*(api)?\W?_?(key|secret|token|password)\W*", re.I
)


@dataclass
class Keys:
    """What the variable and the file hold. A line that has a problem yields no key."""

    names: dict[bytes, str] = field(default_factory=dict)  # by the secret's digest
    problems: list[str] = field(default_factory=list)
    unreadable: str | None = None


def keys_file(live: LiveSettings) -> str | None:
    return live.http.keys_file or os.environ.get(FILE_VARIABLE) or None


def keys_configured(live: LiveSettings) -> bool:
    """Whether requests need a key. They do once a source is named, even one that yields no key."""
    return bool(os.environ.get(KEYS_VARIABLE) or keys_file(live))


def digest(secret: bytes | str) -> bytes:
    raw = secret if isinstance(secret, bytes) else secret.encode(errors="surrogateescape")
    return hashlib.sha256(b"forebay api key " + raw).digest()


def name_for(secret: str) -> str:
    """For a key that has no name. One by position would pass its jobs to another when the list is edited."""
    return f"key-{digest(secret).hex()[:8]}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_guessable(secret: str) -> bool:
    return len(secret) < MIN_SECRET_CHARS or len(set(secret)) < 5


def read_sources(live: LiveSettings) -> tuple[str, str | None, str, str | None]:
    """The variable, the file's path, its text, and why it cannot be read: the arguments of `parse_keys`."""
    variable, path = os.environ.get(KEYS_VARIABLE, ""), keys_file(live)
    try:
        raw = Path(path).expanduser().read_bytes() if path else b""
        return variable, path, raw.decode(json.detect_encoding(raw)), None
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is neither UTF-8 nor UTF-16"
        return variable, path, "", f"The keys file {path} cannot be read: {cause}."


def parse_keys(variable: str, path: str | None, text: str, unreadable: str | None, *, exposed: bool) -> Keys:
    """`exposed` says that the server listens beyond loopback."""
    keys = Keys(unreadable=unreadable)
    for source, content in ((KEYS_VARIABLE, variable), (f"the keys file {path}", text)):
        for number, entry in _entries(content, in_file=source != KEYS_VARIABLE):
            if entry is None:
                problem = f"is not NAME:SECRET. Give each key a name, and start a comment with #. {_MAKE_ONE}"
            elif exposed and is_guessable(entry[1]):
                problem = (
                    f"has a secret that could be guessed. Beyond loopback, a secret needs at least "
                    f"{MIN_SECRET_CHARS} varied characters. {_MAKE_ONE}"
                )
            elif keys.names.setdefault(digest(entry[1]), entry[0]) != entry[0]:
                problem = "repeats the secret of a key with another name. Give each key its own."
            else:
                continue
            keys.problems.append(f"Line {number} of {source} {problem}")
    return keys


def check_keys(live: LiveSettings, host: str | None) -> Keys:
    """The keys, or `ConfigError` if a server that listens on `host` must not run with them."""
    if not is_loopback(host) and not keys_configured(live) and not live.http.allow_anonymous:
        raise ConfigError(
            f"No API key is set, so anyone who can reach {host or 'this machine'} could use this server. "
            f"Set {KEYS_VARIABLE}=NAME:SECRET, or listen on 127.0.0.1. If anyone may call it, pass "
            "--allow-anonymous, or set 'allow_anonymous: true' under 'http' in the Gateway's user_config."
        )
    keys = parse_keys(*read_sources(live), exposed=not is_loopback(host))
    if keys.problems:
        raise ConfigError("\n".join(list(dict.fromkeys(keys.problems))[:10]))
    return keys


def share_mismatches(live: LiveSettings, keys: Keys) -> list[str]:
    """A sentence for each entry of `shares` that matches no key, and for each key that it shuts out."""
    names = sorted(set(keys.names.values())) if keys_configured(live) else [ANONYMOUS]
    advice = suggest if keys.names else lambda *_: "No API key is set here."
    return [
        *(
            f"user_config.shares.{entry}: no key has this name. {advice(entry, names)}"
            for entry in live.shares
            if entry not in (*names, DEFAULT_SHARE)
        ),
        *(
            f"The key '{name}' gets 403: user_config.shares lists neither it nor '{DEFAULT_SHARE}'."
            for name in names
            if not live.has_share(name)
        ),
    ]


def _entries(text: str, *, in_file: bool) -> Iterator[tuple[int, tuple[str, str] | None]]:
    """Each name and secret with its line's number, or None for what is not plainly a key."""
    lines = [re.sub(r"(^|\s)#.*", "", line).strip().strip(",") for line in text.splitlines()]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    has_generated = any(map(_looks_generated, re.split(r"[\s:,]+", " ".join(lines))))
    for number, line in numbered:
        parts = list(filter(None, map(str.strip, line.split(","))))
        if _HEADER.fullmatch(line):
            if len(numbered) == 1:
                yield number, None
        elif (pair := _PAIR.fullmatch(line)) and not _looks_generated(pair["name"]):
            yield number, (pair["name"], pair["secret"]) if _looks_generated(pair["secret"]) else None
        else:
            for part in parts:
                if named := _NAMED.fullmatch(part):
                    # Among real keys, "Owner: ops" is a remark.
                    is_remark = named["gap"] and has_generated and is_guessable(named["secret"])
                    yield number, None if is_remark else (named["name"], named["secret"])
                    continue
                secret = bare["secret"] if (bare := _BARE.fullmatch(part)) else ""
                if in_file:  # One of several cells may be a customer's id, however random it looks.
                    is_key = len(parts) == 1 and not pair and _looks_generated(secret)
                else:
                    is_all = len(numbered) == len(parts) == 1
                    is_key = _looks_generated(secret) or (is_all and any(map(str.isalnum, secret)))
                yield number, (name_for(secret), secret) if is_key else None


def _looks_generated(text: str) -> bool:
    """Whether it cannot be a name, a date or a title, which are a few words and short numbers."""
    switches = re.findall(r"(?=[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z]\d|\d[A-Za-z])", text)
    unbroken = re.search(r"[a-z]{20}|[A-Z]{20}|\d{20}|\d{8}[A-Za-z]{3}|[a-z]{10}\d{6}", text)
    return not is_guessable(text) and "@" not in text and (len(switches) >= 5 or bool(unbroken))
