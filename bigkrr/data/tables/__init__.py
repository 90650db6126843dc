"""Users' tables, read as batches of named columns, and their cells read as numbers, dates or text."""
