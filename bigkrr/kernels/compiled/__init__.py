"""The fused tile loops. Importing `loops` loads numba, which takes a second: do it late."""

from bigkrr.importing import uncollected

with uncollected():
    import numba  # noqa: F401
