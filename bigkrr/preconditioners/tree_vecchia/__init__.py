"""Vecchia's preconditioner in one to three dimensions, on rows that first merge in pairs up a tree."""
