"""From any source to checked row blocks."""
