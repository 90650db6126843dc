"""The Vecchia preconditioner in any number of columns: families of nearby rows, each given the rows around it."""
