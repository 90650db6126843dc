"""Jobs: a table in, a model out; job files; submit, status and cancel."""
