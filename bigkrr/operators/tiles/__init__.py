"""K in tiles that the workers compute or keep."""
