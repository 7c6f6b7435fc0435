"""Graph overlays and per-metric error maps."""
