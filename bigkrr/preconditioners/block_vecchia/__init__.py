"""Vecchia's preconditioner in any number of columns: supernodes of nearby rows, each given the rows around it."""
