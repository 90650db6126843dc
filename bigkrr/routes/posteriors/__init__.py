"""The Gaussian process whose mean is a ridge model, for each route."""
