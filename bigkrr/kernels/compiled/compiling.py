"""`compiled`, the decorator for every numba function, with a cache that never serves old or damaged code.

numba's own cache follows only the function's file, and loads whatever bytes it finds.
"""

import hashlib
import inspect
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

HERE = Path(__file__).parent
DIGEST_BYTES = hashlib.sha256().digest_size


def compiled(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit`, without the GIL. `options` are numba's.

    The function may use what is in its own folder, in this one, and in `kernels/formula.py`.
    """
    if function is None:
        return partial(compiled, **options)
    dispatcher = numba.njit(**{"nogil": True, "error_model": "numpy", **options})(function)
    with suppress(RuntimeError, OSError):  # No cache folder is writable.
        dispatcher._cache = _CheckedCache(function)
    return dispatcher


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = _sources(Path(inspect.getfile(function)).parent), self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(Path(self.cache_path, self._impl.filename_base), origin)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba's own would first import its whole compiler, which finished code does not need."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _CheckedFiles:
    """One file for each signature, after a hash of its content and of all that it was compiled from."""

    def __init__(self, stem: Path, origin: Any) -> None:
        self._stem, self._origin = stem, origin

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            content = self._path(key).read_bytes()
            if content[:DIGEST_BYTES] == self._digest(key, payload := content[DIGEST_BYTES:]):
                return pickle.loads(payload)
        return None

    def save(self, key: Any, data: Any) -> None:
        payload, draft = dumps(data), Path(f"{self._stem}.{uuid.uuid4().hex}")
        try:
            draft.write_bytes(self._digest(key, payload) + payload)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _digest(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(repr((numba.__version__, self._origin, key)).encode() + payload).digest()


@cache
def _sources(folder: Path) -> list[bytes]:
    paths = {*folder.glob("*.py"), *HERE.glob("*.py"), HERE.parent / "formula.py"}
    return [hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)]
