"""The passes on the tensor graph, before fusion."""
