"""Where tasks run, and inside what budget."""
