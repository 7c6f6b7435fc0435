"""TOPO: precision and recall of the road samples that are reachable from seed points."""
