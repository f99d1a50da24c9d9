"""Brings the operands of GEMMs and attention from global memory to a matrix unit."""
