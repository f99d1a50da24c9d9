"""Compiles, loads and runs MLIR functions on one device. It knows no OpenVINO.

Every route but the GPU plugin's is an adapter over a `LoadedModel`, and over an `Instance` of it for each caller.
"""
