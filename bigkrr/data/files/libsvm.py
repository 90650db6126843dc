"""Files in the libsvm (svmlight) format: a target, and then index:value pairs."""

import io
import warnings
from codecs import BOM_UTF8
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from bigkrr.data.data_file import DataFile
from bigkrr.data.files.array_files import ArraySource, require_room_for_sparse
from bigkrr.errors import InputError
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.budget import Budget

STATEMENTS = {0: b"indices are zero-based", 1: b"indices are one-based"}  # As scikit-learn writes them.


class LibsvmSource(ArraySource):
    """The members X, which is sparse, and y. A file states neither its width nor its first index."""

    def __init__(self, files: Sequence[DataFile], budget: Budget) -> None:
        name = files[0].name if len(files) == 1 else str(files[0].place)
        super().__init__(
            name, {"X": self._features, "y": lambda: MemoryRows(self._loaded[1], f"y in {name}")}
        )
        self._files, self._budget = files, budget

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """X, with the file's indices as its columns, and y."""
        from scipy import sparse
        from sklearn.datasets import load_svmlight_file

        require_room_for_sparse(self.name, sum(file.size() for file in self._files), self._budget)
        pieces = []
        for file in self._files:
            try:
                with file.open() as (content, _):
                    lines = io.BufferedReader(cast(Any, content))  # Arrow's streams have no lines.
                    lines.read(len(BOM_UTF8) * lines.peek().startswith(BOM_UTF8))
                    pieces.append(load_svmlight_file(lines, zero_based=True))
            except InputError:
                raise
            except (ValueError, OverflowError) as error:
                raise InputError(
                    f"{file.name} cannot be read as libsvm: {error}. "
                    "Each line needs one number as its target, and then index:value pairs in rising order. "
                    "If it is a table, give --delimiter."
                ) from None
        width = max(X.shape[1] for X, _ in pieces)
        for X, _ in pieces:
            X.resize(X.shape[0], width)
        return sparse.vstack([X for X, _ in pieces], "csr"), np.concatenate([y for _, y in pieces])

    def _features(self) -> Rows:
        X, first = self._loaded[0], self._files[0]
        head, remembered = first.head(first.compression), self.first_index
        stated = next((start for start, words in STATEMENTS.items() if words in head), None)
        has_zero = bool((X.indices == 0).any())
        if stated is None and remembered == 1 and has_zero:
            raise InputError(
                f"{self.name} has the index 0, but the file that the model was fitted on counts from 1. If this "
                f'one counts from 0, begin it with the line "# Column {STATEMENTS[0].decode()}". If that one did '
                "too, begin it so, and fit again."
            )
        self.first_index = 0 if has_zero else next(one for one in (stated, remembered, 1) if one is not None)
        X = X[:, self.first_index :]
        if self.n_features is not None:
            if X.shape[1] > self.n_features:
                raise InputError(
                    f"{self.name} has {X.shape[1]:,} features, but the model was fitted on {self.n_features:,}. "
                    "Remove the others, or fit on a file that has the last index on some line, if only as zero."
                    + f' If it counts from 1, begin it with the line "# Column {STATEMENTS[1].decode()}".'
                    * (not self.first_index and not has_zero)
                )
            if X.shape[1] < self.n_features and X.nnz and not has_zero and stated is remembered is None:
                warnings.warn(
                    f"{self.name} has neither index 0 nor {self.n_features}, and is read as counting from 1. "
                    "If it counts from 0, put 0:0 after the target on one line.",
                    stacklevel=2,
                )
            X.resize(X.shape[0], self.n_features)
        return MemoryRows(X, self.name)
