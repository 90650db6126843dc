"""K @ V in near-linear time for one to three columns, by a fast multipole method."""
