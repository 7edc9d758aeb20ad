"""What a GGUF file says before its data: metadata, and where each tensor is.

The gguf library makes several arrays for each token, which takes it many seconds, and trusts every count.
"""

import hashlib
import math
import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from engine.checkpoint.folder import refuse_lfs_pointer
from engine.checkpoint.gguf.kinds import KINDS, Kind
from engine.errors import DegasError

MAGIC = b"GGUF"

_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Several times what the largest vocabularies take.
_MOST_BYTES, _MOST_ITEMS, _MOST_ENTRIES = 2**27, 2**22, 2**16
_FIRST_READ = 2**20


class File(NamedTuple):
    """On disk, or still on the hub."""

    path: Path  # where it is, or will be
    shown: str  # in messages
    size: int
    read: Callable[[int, int], bytes]  # from an offset, so many bytes


class Entry(NamedTuple):
    offset: int  # in the file
    shape: tuple[int, ...]  # as torch has it, which is the file's reversed
    type: int

    @property
    def kind(self) -> Kind:
        return KINDS[self.type]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.kind.block * self.kind.block_bytes


class Header(NamedTuple):
    file: File
    metadata: dict[str, Any]
    tensors: dict[str, Entry]  # not checked yet
    size: int
    digest: str  # of those bytes


def on_disk(path: Path) -> File:
    try:
        return File(path, str(path), path.stat().st_size, partial(_read, path))
    except OSError as error:
        raise DegasError(f"cannot read {path}: {error.strerror}") from None


def _read(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return os.pread(file.fileno(), size, offset)
    except OSError as error:
        raise DegasError(f"cannot read {path}: {error.strerror}") from None


def damaged(shown: str | Path, reason: str) -> DegasError:
    shown = os.path.realpath(shown) if os.path.islink(shown) else shown  # the hub's cache would only link it again
    return DegasError(f"{shown} is cut short or damaged ({reason}); delete it and fetch it again")


def read_header(file: File) -> Header:
    """Raises DegasError."""
    cursor = _Cursor(file)
    _check_start(file, cursor.peek(min(file.size, 64)))
    _, _, tensor_count, key_count = cursor.numbers("IIQQ")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise damaged(file.shown, f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = cursor.named(key_count, cursor.value)
    tensors = cursor.named(tensor_count, cursor.entry)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file.shown, "general.alignment is not a power of two")
    if crooked := next((name for name, entry in tensors.items() if entry.offset % alignment), None):
        raise damaged(file.shown, f"{crooked} is not aligned")
    data = cursor.at + -cursor.at % alignment
    tensors = {name: entry._replace(offset=data + entry.offset) for name, entry in tensors.items()}
    return Header(file, metadata, tensors, cursor.at, hashlib.sha256(memoryview(cursor.data)[: cursor.at]).hexdigest())


def _check_start(file: File, start: bytes) -> None:
    refuse_lfs_pointer(file.path, start)
    if start.startswith(_OLDER_MAGICS):
        raise DegasError(f"{file.shown} is in GGML, the format before GGUF; take a GGUF file")
    if not MAGIC.startswith(start[:4]):
        raise DegasError(f"{file.shown} is not a GGUF file: it starts with {start[:16]!r}; fetch it again")
    if len(start) >= 8 and (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        if version and not version & 0xFFFF:
            raise DegasError(f"{file.shown} is big-endian; take the usual file, or convert it with gguf-convert-endian")
        raise DegasError(f"{file.shown} is in version {version} of GGUF, but Degas reads 2 and 3; take another file")


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file, self.data, self.at = file, b"", 0
        self._items = 0

    def peek(self, size: int) -> bytes:
        self._reach(self.at + size)
        return self.data[self.at : self.at + size]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        data = self.peek(struct.calcsize(f"<{codes}"))
        self.at += len(data)
        return struct.unpack(f"<{codes}", data)

    def strings(self, count: int, errors: str = "strict") -> list[str]:
        found, at, unpack = [], self.at, _LENGTH.unpack_from
        data, have = self.data, len(self.data)
        for _ in range(count):  # a vocabulary and its merges are half a million of these
            if (start := at + 8) > have:
                have = len(data := self._reach(start))
            if (at := start + unpack(data, at)[0]) > have:
                have = len(data := self._reach(at))
            try:
                found.append(data[start:at].decode("utf-8", errors))
            except UnicodeDecodeError:
                raise damaged(self.file.shown, f"the text at byte {start:,} is not UTF-8") from None
        self.at = at
        return found

    def named(self, count: int, read: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if not 0 < len(name := self.strings(1)[0]) <= 256 or not name.isprintable():
                raise damaged(self.file.shown, f"{name[:40]!r} is not a name")
            if name in found:
                raise damaged(self.file.shown, f"it has {name} twice")
            found[name] = read(name)
        return found

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            return self._values(key, *self.numbers("IQ"))
        (value,) = self._values(key, kind, 1)
        return _as_written(value) if _NUMBERS.get(kind) == "f" else value

    def entry(self, name: str) -> Entry:
        (dimensions,) = self.numbers("I")
        if dimensions > 4:
            raise damaged(self.file.shown, f"{name} has {dimensions:,} dimensions")
        *shape, kind, offset = self.numbers("Q" * dimensions + "IQ")
        return Entry(offset, tuple(reversed(shape)), kind)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        self._items += count
        if self._items > _MOST_ITEMS:
            raise damaged(self.file.shown, f"{key} claims {count:,} values")
        if kind == _STRING:
            return self.strings(count, "strict" if key.startswith("tokenizer.") else "replace")
        if kind not in _NUMBERS:
            raise damaged(self.file.shown, f"{key} has values of type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def _reach(self, end: int) -> bytes:
        if end > (have := len(self.data)):
            if end > (most := min(self.file.size, _MOST_BYTES)):
                raise damaged(self.file.shown, f"its header goes on past byte {most:,}")
            self.data += self.file.read(have, min(max(end, 2 * have, _FIRST_READ), most) - have)
            if end > len(self.data):
                raise damaged(self.file.shown, f"it ends at byte {len(self.data):,}")
        return self.data


def _as_written(value: float) -> float:
    """The shortest decimal that is this float32: a temperature of 0.6 is stored as 0.60000002."""
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 9) if abs(value) < 1e38)
    return next((each for each in shorter if struct.pack("f", each) == struct.pack("f", value)), value)
