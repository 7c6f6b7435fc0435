"""Internal, domain-independent utilities."""
