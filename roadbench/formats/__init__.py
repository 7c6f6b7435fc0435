"""Readers and writers for graphs and imagery. Axis order, pixel sizes and map projections are resolved here."""

from roadbench.formats.registry import graph_files, read_graph, read_graphs, write_csv, write_graph
from roadbench.formats.source import PairOptions, ReadOptions

__all__ = ["PairOptions", "ReadOptions", "graph_files", "read_graph", "read_graphs", "write_csv", "write_graph"]
