"""Folds, their scores, and the search over kernels and penalties."""
