"""The kernel matrix in each of its forms, and the approximations of it that precondition a solve."""
