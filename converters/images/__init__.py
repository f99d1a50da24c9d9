"""Converters of convolution, pooling and resampling."""
