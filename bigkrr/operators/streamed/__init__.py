"""A loss and its derivatives over a few functions of the rows, by passes that keep nothing of length n."""
