"""A module for each subcommand of `ov-mlir`."""
