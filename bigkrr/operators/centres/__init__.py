"""The kernel at a few of the training rows: choosing them, and measuring what they leave out."""
