"""Learning a kernel's scales and weights by likelihood, and choosing among kernels by validation."""
