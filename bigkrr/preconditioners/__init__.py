"""Approximate inverses of the dual system: low rank, block Vecchia, tree Vecchia, and Ritz pairs."""
