"""Folders, checksummed chunks and the work directory."""
