"""Reading API keys from their variable and their file. No message quotes a line: it may be a secret."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from serve_app.config.base import suggest
from serve_app.config.live import DEFAULT_SHARE, LiveSettings
from serve_app.core.errors import ConfigError
from serve_app.core.request import ANONYMOUS

KEYS_VARIABLE = "FOREBAY_API_KEYS"
FILE_VARIABLE = "FOREBAY_API_KEYS_FILE"
MIN_SECRET_CHARS = 16

_NAME = r"""(?P<q>["']?)(?P<name>[\w.@-]{1,64})(?P=q)"""
_SECRET = r"""(?P<quote>["']?)(?P<secret>[^\s:"'](?:[^\s,]*[^\s,:"'])?)(?P=quote)"""
_BARE = re.compile(rf"(?!.*:){_SECRET}")
_TOKEN = re.compile(r"[\w.~+/-]+=*")  # what RFC 6750 allows in a bearer token
_NAMED = re.compile(rf"{_NAME}\s*:(?P<gap>\s*)(?!//){_SECRET}")
_PAIR = re.compile(rf"(?!.*:){_NAME}\s*[=,;\t]\s*(?![=;]|.*;){_SECRET}")
_HEADER = re.compile(
    r"\W*(key|user)?\W?_?(name|user|id)\W*[:=,;\t]\W*(api)?\W?_?(key|secret|token|password)\W*", re.I
)


class Sources(NamedTuple):
    variable: str
    path: str | None
    file_text: str = ""
    unreadable: str | None = None  # why the file cannot be read

    @property
    def required(self) -> bool:
        """Whether requests need a key. They do once a source is named, even one that yields no key."""
        return bool(self.variable or self.path)


@dataclass
class Keys:
    """What the variable and the file hold. A line that has a problem yields no key."""

    sources: Sources
    names: dict[bytes, str] = field(default_factory=dict)  # by the secret's digest
    problems: list[str] = field(default_factory=list)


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


def read_sources(live: LiveSettings, variables: Mapping[str, str] | None = None) -> Sources:
    variables = os.environ if variables is None else variables
    variable, path = variables.get(KEYS_VARIABLE, ""), live.http.keys_file or variables.get(FILE_VARIABLE)
    try:
        raw = Path(path).expanduser().read_bytes() if path else b""
        return Sources(variable, path, raw.decode(json.detect_encoding(raw)))
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is neither UTF-8 nor UTF-16"
        return Sources(variable, path, unreadable=f"The keys file {path} cannot be read: {cause}.")


def parse_keys(sources: Sources, *, exposed: bool) -> Keys:
    """`exposed` says that the server listens beyond loopback."""
    keys = Keys(sources)
    for source, content, in_file in (
        (f"{KEYS_VARIABLE} (or --api-key)", sources.variable, False),
        (f"the keys file {sources.path}", sources.file_text, True),
    ):
        for number, entry in _entries(content, in_file=in_file):
            if entry is None:
                problem = (
                    "is not plainly a key. Write NAME:SECRET, with no space, and start a comment with #."
                )
            elif exposed and is_guessable(entry[1]):
                problem = (
                    f"has a secret that could be guessed. Beyond loopback, a secret needs at least "
                    f"{MIN_SECRET_CHARS} varied characters. `openssl rand -hex 24` makes a good one."
                )
            elif keys.names.setdefault(digest(entry[1]), entry[0]) != entry[0]:
                problem = "repeats the secret of a key with another name. Give each key its own."
            else:
                continue
            keys.problems.append(f"Line {number} of {source} {problem}")
    return keys


def check_keys(live: LiveSettings, host: str | None, variables: Mapping[str, str] | None = None) -> Keys:
    """The keys, or `ConfigError` if a server that listens on `host` must not run with them."""
    keys = parse_keys(read_sources(live, variables), exposed=not is_loopback(host))
    if not is_loopback(host) and not keys.sources.required and not live.http.allow_anonymous:
        raise ConfigError(
            f"No API key is set, so anyone who can reach {host or 'this machine'} could use this server. "
            f"Set {KEYS_VARIABLE}=NAME:SECRET, or listen on 127.0.0.1. If anyone may call it, pass "
            "--allow-anonymous, or set 'allow_anonymous: true' under 'http' in the Gateway's user_config."
        )
    if keys.problems:
        raise ConfigError("\n".join(list(dict.fromkeys(keys.problems))[:10]))
    return keys


def operator_secrets(live: LiveSettings) -> list[str]:
    """The secrets in the variable and the file that may be an operator's, to call another cluster with."""
    sources = read_sources(live)
    lines = (*_entries(sources.variable, in_file=False), *_entries(sources.file_text, in_file=True))
    keys = [entry for _, entry in lines if entry]
    return [
        secret
        for name, secret in keys
        if len(keys) == 1 or name == "operator" or live.share_of(name).role == "operator"
    ]


def share_mismatches(live: LiveSettings, keys: Keys) -> list[str]:
    """A sentence for each entry of `shares` that matches no key, and for each key that it shuts out."""
    names = sorted(set(keys.names.values())) if keys.sources.required else [ANONYMOUS]
    shut_out = [name for name in names if not live.has_share(name)]
    return [
        *(
            f"user_config.shares.{entry}: no key has this name. {suggest(entry, names[:100])}"
            if keys.names
            else f"user_config.shares.{entry}: no key has this name, since no API key is set here."
            for entry in live.shares
            if entry not in (*names, DEFAULT_SHARE)
        ),
        *(
            f"The key '{name}' gets 403: user_config.shares lists neither it nor '{DEFAULT_SHARE}'."
            for name in shut_out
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
            if len(numbered) == 1:  # with nothing under it, it may have been meant as a key
                yield number, None
        elif (pair := _PAIR.fullmatch(line)) and not _looks_generated(pair["name"]):
            yield number, (pair["name"], pair["secret"]) if _looks_generated(pair["secret"]) else None
        else:
            for part in parts:
                if named := _NAMED.fullmatch(part):
                    # Among generated secrets, "Contact: ops@example.com" and "10:30" are remarks.
                    like_prose = named["gap"] or named["name"][0].isdigit()
                    is_remark = like_prose and has_generated and not _looks_generated(named["secret"])
                    yield number, None if is_remark else (named["name"], named["secret"])
                    continue
                secret = bare["secret"] if (bare := _BARE.fullmatch(part)) else ""
                if in_file:  # One of several cells may be a customer's id, however random it looks.
                    is_key = len(parts) == 1 and _TOKEN.fullmatch(secret) and _looks_generated(secret)
                else:
                    is_all = len(numbered) == len(parts) == 1
                    is_key = _looks_generated(secret) or (is_all and any(map(str.isalnum, secret)))
                yield number, (name_for(secret), secret) if is_key else None


def _looks_generated(text: str) -> bool:
    """Whether it cannot be a name, a date or a title, which are a few words and short numbers."""
    switches = re.findall(r"(?=[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z]\d|\d[A-Za-z])", text)
    unbroken = re.search(r"[a-z]{20}|[A-Z]{20}|\d{20}|\d{8}[A-Za-z]{3}|[a-z]{10}\d{6}", text)
    return not is_guessable(text) and "@" not in text and (len(switches) >= 5 or bool(unbroken))
