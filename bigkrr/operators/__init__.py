"""The kernel matrix in each of its forms: dense, in tiles, through a tree, on centres, and in streamed passes."""
