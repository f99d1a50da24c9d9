"""Measures on the user's device what the cost model only estimates."""
