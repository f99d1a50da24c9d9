"""Recurrent layers, and loops whose steps can be one kernel."""
