"""A fitted function: its stored format, and streamed prediction."""
