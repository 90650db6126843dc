"""Vecchia's sparse inverse Cholesky factor, as a preconditioner in one to three dimensions."""
