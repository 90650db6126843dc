"""The low-rank preconditioner: K ≈ F Fᵀ by randomly pivoted Cholesky, inverted by Woodbury's identity."""
