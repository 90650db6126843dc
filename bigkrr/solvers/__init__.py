"""Solvers and accumulators that know only arrays and operators."""
