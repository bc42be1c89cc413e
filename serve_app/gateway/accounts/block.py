"""One period's usage, held by column, so that filtering and summing it needs no Python loop over its rows."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import ArrayLike, NDArray

from serve_app.gateway.accounts.counts import FIGURES

OTHER_USERS = "(others)"
MAX_USER_ROWS = 20_000


class Labels(NamedTuple):
    key: str
    model: str
    kind: str  # the model's task
    batch: str  # "batch", or empty
    user: str


_KEY, _USER = Labels._fields.index("key"), Labels._fields.index("user")
_Packed = tuple[str, bytes]  # a NumPy type and an array's bytes


class _StoredBlock(Struct):
    names: list[list[str]]
    codes: list[_Packed]
    figures: list[_Packed]


@dataclass
class Block:
    names: list[list[str]]  # for each label, the values that it takes
    codes: NDArray[np.int64]  # by label and row: an index into those
    figures: NDArray[np.float64]  # by figure and row

    @classmethod
    def of(cls, rows: Collection[tuple[Sequence[str], Sequence[float]]]) -> Self:
        columns = [[labels[at] for labels, _ in rows] for at in range(len(Labels._fields))]
        names, codes = zip(*map(_coded, columns), strict=True)
        figures = zip_longest(*(figures for _, figures in rows), fillvalue=0)
        return cls(list(names), np.array(codes), _matrix(figures, len(rows)))

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        stored = msgpack.decode(raw, type=_StoredBlock)
        codes = np.array([np.frombuffer(data, kind) for kind, data in stored.codes], np.int64)
        figures = (np.frombuffer(data, kind) for kind, data in stored.figures)
        return cls(stored.names, codes, _matrix(figures, codes.shape[1]))

    def encode(self) -> bytes:
        names, codes = [], []
        for values, column in zip(self.names, self.codes, strict=True):
            used, column = np.unique(column, return_inverse=True)
            names.append([values[code] for code in used.tolist()])
            codes.append(_packed(column))
        return msgpack.encode(_StoredBlock(names, codes, list(map(_packed, self.figures))))

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    def plus(self, other: "Block") -> "Block":
        """Past `MAX_USER_ROWS`, the lightest users of the keys that have the most become `OTHER_USERS`."""
        names, codes = [], []
        for at, own in enumerate(self.names):
            values, recoded = _coded([*own, *other.names[at], *([OTHER_USERS] if at == _USER else ())])
            names.append(values)
            codes.append(np.concatenate([self.codes[at], recoded[len(own) + other.codes[at]]]))
        both = Block(names, np.array(codes), np.hstack([self.figures, other.figures])).summed(Labels._fields)
        named = np.flatnonzero(~both._has("user", ("", OTHER_USERS)))
        if len(named) <= MAX_USER_ROWS:
            return both
        tokens = sum(both.figures[FIGURES.index(name), named] for name in ("input_tokens", "output_tokens"))
        named = named[np.lexsort((-tokens, both.codes[_KEY, named]))]
        keys = both.codes[_KEY, named]
        rank_in_key = np.arange(len(named)) - np.searchsorted(keys, keys)
        lightest = named[np.argsort(rank_in_key, kind="stable")[MAX_USER_ROWS:]]
        both.codes[_USER, lightest] = names[_USER].index(OTHER_USERS)
        return both.summed(Labels._fields)

    def only(self, wanted: Mapping[str, Collection[str]]) -> "Block":
        if not wanted:
            return self
        rows = np.logical_and.reduce([self._has(label, values) for label, values in wanted.items()])
        return Block(self.names, self.codes[:, rows], self.figures[:, rows])

    def summed(self, by: Collection[str]) -> "Block":
        """One row for each combination of these labels. The other labels become empty."""
        kept = np.array([label in by for label in Labels._fields])
        names = [values if keep else [""] for values, keep in zip(self.names, kept, strict=True)]
        shape = [len(values) or 1 for values in names]
        combined = np.ravel_multi_index(tuple(self.codes * kept[:, None]), shape)
        groups, group_of = np.unique(combined, return_inverse=True)
        sums = (np.bincount(group_of, column, len(groups)) for column in self.figures)
        return Block(names, np.array(np.unravel_index(groups, shape)), _matrix(sums, len(groups)))

    def rows(self) -> Iterator[tuple[Sequence[str], Sequence[float]]]:
        """Each row's labels, and its figures as whole numbers where a whole column is."""
        labels = (map(values.__getitem__, self.codes[at].tolist()) for at, values in enumerate(self.names))
        figures = (_narrowed(column.round(10)).tolist() for column in self.figures)
        return zip(zip(*labels, strict=True), zip(*figures, strict=True), strict=True)

    def _has(self, label: str, values: Collection[str]) -> NDArray[np.bool_]:
        at = Labels._fields.index(label)
        return np.isin(self.codes[at], [code for code, name in enumerate(self.names[at]) if name in values])


def _coded(column: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    codes: dict[str, int] = {}
    coded = np.array([codes.setdefault(value, len(codes)) for value in column], np.int64)
    return list(codes), coded


def _matrix(columns: Iterable[ArrayLike], rows: int) -> NDArray[np.float64]:
    """Figures that did not exist when these were stored are zero."""
    matrix = np.zeros((len(FIGURES), rows))
    for at, column in zip(range(len(FIGURES)), columns, strict=False):
        matrix[at] = column
    return matrix


def _narrowed(column: NDArray[np.generic]) -> NDArray[np.generic]:
    whole = column.astype(np.float64).round()
    if not np.allclose(whole, column, rtol=1e-15, atol=0) or whole.max(initial=0) >= 2**63:
        return column
    return whole.astype(
        np.int64 if whole.min(initial=0) < 0 else np.min_scalar_type(int(whole.max(initial=0)))
    )


def _packed(column: NDArray[np.generic]) -> _Packed:
    column = _narrowed(column)
    return column.dtype.str, column.tobytes()
