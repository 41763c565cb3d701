"""Reading a file's text however it was saved, within limits."""

import gzip
import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError, RematError

MAX_FILE_BYTES = 256 * 2**20  # after decompression too
MAX_NESTING = 100
MAX_NODES = 1_000_000
_MAX_CONTAINERS = 12_000_000  # lists and objects in one JSON file
_CHUNK = 2**20
_ENCODINGS = [
    "ascii",
    "cp1252",
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
]
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class Unreadable(Exception):
    """What is wrong with a file's content, before it is known which error to raise it as."""


def read_bytes(path: PathLike) -> bytes:
    try:
        with Path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            if file.seekable():  # measure it first, so that refusing it takes no memory
                size = 0
                while size <= MAX_FILE_BYTES and (chunk := stream.read(_CHUNK)):
                    size += len(chunk)
                _require_size(size)
                stream.seek(0)
                return stream.read()
            data = stream.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as cause:
        raise Unreadable(f"The gzip data is cut short or damaged ({cause}). Save it again.") from None
    except (OSError, ValueError) as cause:
        raise FileError(
            f"Cannot read {path}: {getattr(cause, 'strerror', cause)}. Check the path."
        ) from cause
    _require_size(len(data))
    return data


def _require_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unreadable(
            f"It holds over {MAX_FILE_BYTES >> 20} MiB, which is the limit. Check that it is the file meant."
        )


def decode(data: bytes, encoding: str | None = None) -> str:
    """By default UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or Excel's Windows-1252."""
    import chardet

    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Unreadable("It is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
    encoding = (
        encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    )
    try:
        text = data.decode(encoding or "utf-8").lstrip("\ufeff").rstrip("\x1a\x00")
    except (UnicodeError, LookupError):
        raise Unreadable(
            f"It is not text in {encoding or 'a known encoding'}. Save it as UTF-8, or name a graph's "
            "encoding (encoding=, or convert --encoding)."
        ) from None
    if not text.strip():
        raise Unreadable("It is empty. Save it again.")
    return text


def parse_json(text: str) -> Any:
    _require_modest_structure(text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as cause:
        if getattr(cause, "msg", None) == "Extra data":
            raise Unreadable(
                "It holds more than one JSON value, as JSON Lines does. Save just one."
            ) from None
        raise Unreadable(f"It is not complete JSON ({str(cause)[:100]}). Save it again.") from None


def read_json(path: PathLike, error: type[RematError]) -> Any:
    """Parse a JSON file; what is wrong with its content is raised as `error`."""
    try:
        return parse_json(decode(read_bytes(path)))
    except Unreadable as cause:
        raise error(f"{path}: {cause}") from None


def require_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise Unreadable(
            f"It has over {MAX_NODES:,} nodes, which is the limit. Split the graph, or merge nodes."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Unreadable(f"The key {key!r} appears twice in one object. Keep one.")
    return record


def _require_modest_structure(text: str) -> None:
    """Count the brackets outside strings, before anything is built from them."""
    import numpy as np

    bare = text.replace("\\\\", "").replace('\\"', "")
    depth = quotes = containers = 0
    for start in range(0, len(bare), _CHUNK):
        marks = np.frombuffer(
            bare[start : start + _CHUNK].encode(errors="replace").translate(None, _NOT_STRUCTURE), np.uint8
        )
        is_quote = marks == ord('"')
        brackets = marks[~is_quote & ((quotes + np.cumsum(is_quote)) % 2 == 0)]
        opens = np.isin(brackets, list(b"[{"))
        levels = depth + np.cumsum(np.append(0, np.where(opens, 1, -1)))
        depth, quotes, containers = (
            int(levels[-1]),
            quotes + int(is_quote.sum()),
            containers + int(opens.sum()),
        )
        if levels.max() > MAX_NESTING:
            raise Unreadable(
                f"It nests over {MAX_NESTING} deep, which is the limit. Check that it is the file meant."
            )
        if containers > _MAX_CONTAINERS:
            raise Unreadable(
                f"It has over {_MAX_CONTAINERS:,} lists and objects, which is the limit. Split it."
            )
