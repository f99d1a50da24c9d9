"""The schedules of matrix products: tiled GEMMs, and GEMVs for a few rows."""
