"""The Gram matrix: its tiling, its store, and its product with vectors."""
