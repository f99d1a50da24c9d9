"""Models with random weights, which `ov-mlir report` and the benchmarks run. Private."""
