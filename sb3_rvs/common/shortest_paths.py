"""All-pairs shortest paths in small, dense graphs."""

import numpy as np


def find_shortest_paths(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the shortest path between each pair of nodes with the Floyd-Warshall algorithm.

    :param costs: ``costs[i, j]`` is the cost of the edge from node ``i`` to node ``j``, or infinity if there is none.
    :return: The matrices ``(distances, next_nodes)``. If no path exists, they contain infinity and ``j``.
    """
    distances = costs.astype(np.float32)
    np.fill_diagonal(distances, 0)
    next_nodes = np.tile(np.arange(len(costs), dtype=np.int32), (len(costs), 1))
    for node in range(len(costs)):
        via_node = distances[:, node, None] + distances[node]
        np.copyto(next_nodes, next_nodes[:, node, None], where=via_node < distances)
        np.minimum(distances, via_node, out=distances)
    return distances, next_nodes
