"""Converters of the ops that move, look up, scatter or sort elements."""
