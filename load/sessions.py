"""Reads recorded sessions of agents: the size of each turn and what it repeats, with no text."""

from pathlib import Path
from typing import Annotated

from msgspec import DecodeError, Meta, Struct
from msgspec.json import Decoder

from load.trace import TraceError

BLOCK_TOKENS = 64
_Tokens = Annotated[int, Meta(ge=0, le=10**8)]


class Turn(Struct, frozen=True):
    think_s: Annotated[float, Meta(ge=0)]  # the pause before it
    input_tokens: _Tokens
    output_tokens: _Tokens
    blocks: list[tuple[int, _Tokens]]  # runs of whole blocks: the first id, and how many

    @property
    def block_ids(self) -> list[int]:
        """Within one session, equal ids mark equal text. The input's last, partial block has none."""
        return [block for first, count in self.blocks for block in range(first, first + count)]


class Session(Struct, frozen=True):
    turns: list[Turn]
    common_tokens: _Tokens = 0  # the system prompt and the tools


def read_sessions(path: Path) -> list[Session]:
    """The file has a session on each line, as JSON."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise TraceError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    decode, sessions = Decoder(Session).decode, []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            sessions.append(session := decode(line))
        except DecodeError as error:
            raise TraceError(f"{path}, line {number}, is not a session: {error}.") from None
        for place, turn in enumerate(session.turns, 1):
            # A recorder may count the partial block too.
            if (blocks := sum(count for _, count in turn.blocks)) > turn.input_tokens // BLOCK_TOKENS + 1:
                raise TraceError(
                    f"{path}, line {number}: turn {place} has {blocks} blocks of {BLOCK_TOKENS} tokens, "
                    f"but only {turn.input_tokens} input_tokens."
                )
    if not any(session.turns for session in sessions):
        raise TraceError(f"{path} holds no turn.")
    return sessions
