"""Rounds on a `distributed` cluster."""
