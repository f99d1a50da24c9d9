"""Runs every entry of the op registry against NumPy, on whatever device is there. Private."""
