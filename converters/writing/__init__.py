"""The vocabulary that converters are written in: scalars, tensors, linalg ops, and the writer of their text."""
