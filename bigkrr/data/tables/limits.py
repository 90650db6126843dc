"""The most that a table may hold. docs/tables.md states these."""

MAX_COLUMNS = 100_000  # Also after one-hot encoding.
MAX_LINE_CHARACTERS = 8_000_000
MAX_LEVELS = 50  # Of a text column that is one-hot. With more, their effects stand in.
MAX_NAMED_LEVELS = 1_000  # Of one that is named in --categorical, and of a label.
MAX_KNOWN_LEVELS = 1_000_000  # Of any text column. Later ones count as not seen.
MAX_UNIQUE_LEVELS = 100_000  # So many cells that all differ are names of rows.
MAX_TITLE_ROWS = 100
