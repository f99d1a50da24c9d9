"""The middle IR: a graph of tensors and, after fusion, a list of kernels. It has a printer and a verifier."""
