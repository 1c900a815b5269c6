"""Connected components of a graph, by union-find."""

from collections.abc import Hashable, Iterable


def find_roots[Node: Hashable](edges: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Return a dict that maps each node of `edges` to the root of its connected component."""
    parents: dict[Node, Node] = {}

    def find_root(node: Node) -> Node:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for first, second in edges:
        parents[find_root(first)] = find_root(second)
    return {node: find_root(node) for node in parents}
