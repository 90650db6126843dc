"""Choosing a kernel and a penalty: by a grid search (`grid_search`), or by learning the kernel (`learning`)."""
