"""The most that a table may hold. docs/tables.md states these."""

MAX_COLUMNS = 100_000  # Also after one-hot encoding.
MAX_LINE_CHARACTERS = 8_000_000
MAX_LEVELS = 50  # Of a text column; with more it is left out.
MAX_NAMED_LEVELS = 1_000  # Of a column named in --categorical, and of a label.
MAX_RICH_LEVELS = 100_000  # Of a text column in the rich encoding.
MAX_TITLE_ROWS = 100
