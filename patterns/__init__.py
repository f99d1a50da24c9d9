"""Finds the groups of nodes that become MLIROps. Private. It sees only op types and edges."""
