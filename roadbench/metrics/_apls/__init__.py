"""Average path length similarity (APLS)."""
