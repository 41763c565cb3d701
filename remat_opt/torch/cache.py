"""Files that spare a later process some work. Without them everything is only slower."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from remat_opt._support.files import write_text


def cache_folder() -> Path:
    return _folder(os.environ.get("REMAT_OPT_CACHE"))


@cache
def _folder(chosen: str | None) -> Path:
    return Path(chosen or platformdirs.user_cache_dir("remat_opt")).expanduser()


def read_cached(path: Path) -> Any:
    """None where it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_cached(path: Path, content: Any) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(content))
