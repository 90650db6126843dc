"""One module for each suite, with `add_options(parser)` and `run(bench, options)`."""
