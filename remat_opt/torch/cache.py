"""Files that spare a later process some work. Without them everything is only slower."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from remat_opt._support.checked import read_entry, source_digest, write_entry


def cache_folder() -> Path:
    return _folder(os.environ.get("REMAT_OPT_CACHE"))


@cache
def _folder(chosen: str | None) -> Path:
    return Path(chosen or platformdirs.user_cache_dir("remat_opt")).expanduser()


def read_cached(path: Path) -> Any:
    """None where it is missing, damaged, renamed, or written by another release."""
    content = read_entry(path, _key(path))
    return None if content is None else json.loads(content)


def write_cached(path: Path, content: Any) -> None:
    write_entry(path, _key(path), json.dumps(content).encode())


def _key(path: Path) -> str:
    return f"{path.name} {source_digest()}"
