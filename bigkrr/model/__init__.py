"""A fitted model: its function, link and calibration, and its stored format. Start at `model.py`."""
