"""Low-rank approximations of the Gram matrix, kept beside the rows."""
