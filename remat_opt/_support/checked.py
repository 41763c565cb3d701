"""What a cache or a journal needs to tell that an entry is whole, and that this code made it."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import remat_opt
from remat_opt._support.files import replacing


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()


@cache
def source_digest() -> str:
    """Of the whole package, since a checkout changes while its version does not."""
    root = Path(remat_opt.__file__).parent
    folders = os.walk(root, followlinks=True)
    paths = (Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
    # An editor's lock file is a link to nowhere.
    sources = sorted(digest(path.name, path.read_bytes()) for path in paths if path.is_file())
    return digest(remat_opt.__version__, *sources)


def checksummed(key: str, content: bytes) -> bytes:
    """The content after a line that ties it to a key, which stands for all that it was made from."""
    return digest(key, content).encode() + b"\n" + content


def verified(key: str, data: bytes) -> bytes | None:
    """The content, or None if it is damaged or was made for another key."""
    checksum, _, content = data.partition(b"\n")
    return content if checksum == digest(key, content).encode() else None


def read_entry(path: Path, key: str) -> bytes | None:
    try:
        return verified(key, path.read_bytes())
    except OSError:
        return None


def write_entry(path: Path, key: str, content: bytes) -> None:
    """A cache that cannot be written is bypassed."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(checksummed(key, content))


def newest(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern), key=lambda path: -path.stat().st_mtime)
    except OSError:  # another process is tidying up
        return []


def keep_newest(folder: Path, pattern: str, count: int) -> None:
    for path in newest(folder, pattern)[count:]:
        with suppress(OSError):
            path.unlink()
