"""Tests on real Dask processes. As a package, it stops them once its last test has run."""
