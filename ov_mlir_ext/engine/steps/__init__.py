"""Runs a model that is more than one function: its kernels take turns with calls of the host, branches and loops."""
