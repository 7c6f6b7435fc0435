"""Perfect network output for a graph: its target masks, and a scorer that reads the graph."""

import numpy as np
from scipy.spatial import KDTree

from roadbench.graph.subdivision import subdivide_edges
from roadbench.learning.edges import find_neighbours, label_pairs
from roadbench.methods.sam_road.decoder import create_default_decoder, decode_paper
from roadbench.methods.sam_road.method import make_labels


def create_oracle(graph, shape, settings):
    labels, dense_graph = make_labels(settings, graph, shape), subdivide_edges(graph, 1.0)

    def score_pairs(vertices):
        targets = find_neighbours(vertices, settings.target_count, settings.pair_radius_px)
        nodes = KDTree(dense_graph.nodes).query(vertices)[1]
        target_nodes = np.where(targets >= 0, nodes[targets], -1)
        scores = label_pairs(dense_graph, nodes, target_nodes, 1.25 * settings.pair_radius_px)
        return np.column_stack((np.nonzero(targets >= 0)[0], targets[targets >= 0])), scores[targets >= 0].astype(float)

    return np.stack((labels["keypoints"], labels["road"])).astype(np.float16), score_pairs


def decode_perfect_output(graph, shape, settings, threshold=0.5):
    masks, score_pairs = create_oracle(graph, shape, settings)
    if settings.decoder == "paper":
        return decode_paper(masks, score_pairs, settings, threshold)
    return create_default_decoder(masks, score_pairs, settings)(threshold)
