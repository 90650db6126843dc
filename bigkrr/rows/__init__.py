"""Matrices that are read a block of rows at a time, and how they are cut."""
