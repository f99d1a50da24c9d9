"""Takes a model, and returns one in which MLIROps replace the matched nodes."""
