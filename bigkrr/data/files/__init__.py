"""Users' files: finding them, opening the arrays among them, and writing predictions."""
