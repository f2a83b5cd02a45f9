"""Stores the results of the first-use check in memory and, where possible, on disk."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Verdict(NamedTuple):
    failure: str | None  # None if the config passed


_verdicts: dict[str, Verdict] = {}


def load_verdict(key: str) -> Verdict | None:
    """Returns None if `key` has no verdict, or if its file is unreadable or corrupt."""
    if key not in _verdicts:
        with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
            path = _get_verdict_path(key)
            failure = json.loads(path.read_text())["failure"]
            _verdicts[key] = Verdict(failure and f"{failure} (delete {path} to check again)")
    return _verdicts.get(key)


def store_verdict(key: str, failure: str | None, is_persistent: bool) -> Verdict:
    """Without a writable cache directory, the verdict lasts until the process exits."""
    _verdicts[key] = Verdict(failure)
    if is_persistent:
        with suppress(OSError, RuntimeError):
            path = _get_verdict_path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            # The rename is atomic, so concurrent processes never read a partial file.
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                temporary_path = Path(directory, path.name)
                temporary_path.write_text(json.dumps({"failure": failure, "key": key}))
                temporary_path.replace(path)
    return _verdicts[key]


def _get_verdict_path(key: str) -> Path:
    """Raises RuntimeError if it needs the home directory and the user has none."""
    directory = os.environ.get("AXATTN_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "axattn"
    )
    return Path(directory, "verdicts", f"{hashlib.sha256(key.encode()).hexdigest()}.json")
