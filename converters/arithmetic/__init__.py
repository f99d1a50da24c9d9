"""Converters of elementwise ops, reductions, norms, matrix products and attention."""
