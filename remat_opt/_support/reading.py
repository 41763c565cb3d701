"""Reading a file's text however it was saved, within limits."""

import gzip
import json
import os
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError, OptionError, RematError

MAX_FILE_BYTES = 256 * 2**20  # after decompression too
MAX_NESTING = 100
MAX_NODES = 1_000_000
_MAX_CONTAINERS = 12_000_000  # lists and objects in one JSON file
_CHUNK = 2**20
_SURE = 0.7  # chardet gives Unicode and declared encodings 0.8 or more, and its guesses far less
_WRONG_FILE = "Check that it is the file meant."
_NAME_THE_ENCODING = "Save it as UTF-8, or name a graph's encoding (encoding=, or convert --encoding)."
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class Unreadable(Exception):
    """What is wrong with a file's content, before it is known which error to raise it as."""


def read_bytes(path: PathLike, most: int | None = None, remedy: str = _WRONG_FILE) -> bytes:
    """Unpacked if it is gzipped. It is measured first, so that refusing it takes no memory."""
    most = most or MAX_FILE_BYTES
    try:
        with Path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            size = os.fstat(file.fileno()).st_size if stream is file else 0
            if stream is not file and file.seekable():
                while size <= most and (chunk := stream.read(_CHUNK)):
                    size += len(chunk)
                stream.seek(0)
            data = b"" if size > most else stream.read(size or most + 1)  # a pipe has no size
    except (gzip.BadGzipFile, EOFError, zlib.error) as cause:
        raise Unreadable(f"The gzip data is cut short or damaged ({cause}). Save it again.") from None
    except (OSError, ValueError) as cause:
        raise FileError(
            f"Cannot read {path}: {getattr(cause, 'strerror', cause)}. Check the path."
        ) from cause
    if max(size, len(data)) > most:
        limit = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
        raise Unreadable(f"It holds over {limit}, which is the limit. {remedy}")
    return data


def decode(data: bytes, encoding: str | None = None) -> str:
    """In the encoding that chardet finds, unless one is given."""
    import chardet

    # Only XML can name its encoding. Elsewhere the rare ones would win on a short file by chance.
    era = chardet.EncodingEra.ALL if data.startswith(b"<?xml") else chardet.EncodingEra.MODERN_WEB
    given = {"encoding": encoding, "confidence": 1}
    guess: Any = given if encoding else chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1)
    if guess["encoding"] is None:
        raise Unreadable(
            f"It is not text ({guess.get('mime_type', 'binary')}). {_WRONG_FILE} Unpack an archive first."
        )
    try:
        text = data.decode(guess["encoding"])
    except LookupError:
        raise OptionError(f"Unknown encoding {encoding!r}. Give one of Python's, such as 'cp1250'.") from None
    except UnicodeError:
        raise Unreadable(f"It is not text in {guess['encoding']}. {_NAME_THE_ENCODING}") from None
    if not text.strip("\ufeff \t\r\n"):
        raise Unreadable("It is empty. Save it again.")
    # A weak guess stands only where it gives the letters that Excel would have meant.
    if guess["confidence"] < _SURE and text != data.decode("cp1252", "replace"):
        raise Unreadable(
            f"It is not Unicode, and its encoding is not certain: {guess['encoding']}, or Excel's "
            f"Windows-1252? {_NAME_THE_ENCODING}"
        )
    return text.lstrip("\ufeff").rstrip("\x1a\x00")


def parse_json(text: str) -> Any:
    _require_modest_structure(text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as cause:
        if getattr(cause, "msg", None) == "Extra data":
            raise Unreadable(
                "It holds more than one JSON value, as JSON Lines does. Save just one."
            ) from None
        raise Unreadable(
            f"It is not complete JSON ({str(cause)[:100]}). Save it as JSON: no comments, no trailing commas."
        ) from None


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
