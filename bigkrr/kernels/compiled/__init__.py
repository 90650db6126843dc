"""The fused tile loops. Importing `loops` loads numba, which takes a second: do it late."""
