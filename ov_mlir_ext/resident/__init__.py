"""Runs a model that converts whole. We launch its kernels ourselves, and its states stay on the device."""
