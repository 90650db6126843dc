"""Everything that bigkrr raises or warns on purpose."""

import re
import sys
import traceback
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class BigKRRError(Exception):
    """Base of every bigkrr error."""


class InputError(BigKRRError, ValueError):
    """The data, a parameter or a stored model cannot be used as given."""


class BudgetError(InputError):
    """The job does not fit in its memory or disk budget."""


class StorageError(BigKRRError):
    """A disk or an object store refused to read or write."""


class ClusterError(BigKRRError):
    """The Dask cluster is unreachable, has no workers, or runs other software."""


class FitInterrupted(BigKRRError):
    """A fit was asked to stop. With a work directory, running it again resumes it."""


class ConvergenceError(BigKRRError):
    """The solver missed `tol`. `iterate` holds its last coefficients, `residual` their true residual."""

    def __init__(self, message: str, iterate: Any = None, residual: float = float("nan")) -> None:
        super().__init__(message)
        self.iterate = iterate
        self.residual = residual


class PrecisionWarning(UserWarning):
    """The system is singular, or too ill-conditioned for float64 to reach `tol`."""


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called bigkrr, from whatever depth."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    outermost = max(depth for depth, name in enumerate(modules) if name.startswith("bigkrr."))
    warnings.warn(message, category, stacklevel=outermost + 2)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or else lists them."""
    known = {choice.lower(): choice for choice in choices}
    close = get_close_matches(str(word).lower(), known, n=1)
    if close:
        return f'Did you mean "{known[close[0]]}"?'
    names = list(known.values())
    return f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."


def redact(text: str) -> str:
    """`text` without the passwords and query strings of the URLs in it."""
    text = re.sub(r"://([^/\s@:]*:[^\s@]*@)?([^/\s]*@)?", "://", text)  # A user or a password may hold "@".
    return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", text)
