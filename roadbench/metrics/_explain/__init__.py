"""The correspondence between two graphs, and the repairs that turn the proposal into the truth."""
