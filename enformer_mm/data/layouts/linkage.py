"""Linkage of several sources of patient, exam and video identifiers into one group per image."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enformer_mm.data.union_find import find_roots

type _Node = tuple[int, str]
"""The index of a source, and one of its values."""

_TOKEN = re.compile(r"\d+|[^\W\d_]+")


@dataclass(frozen=True)
class IdentifierSource:
    """The identifier values from one table column, annotation field or path component."""

    name: str
    values: Mapping[int, str]
    """By sample index. Samples that it does not identify are absent."""


def link_sources(
    sources: Sequence[IdentifierSource],
) -> tuple[dict[int, tuple[str, str]], list[str]]:
    """Merge `sources` into groups; return the assignments and the names of ignored sources.

    The assignments are a dict from sample index to (source name, group). Samples that share a value
    in any source are in one group, so the coarsest grouping takes precedence. The group name is
    taken from the first of `sources` that identifies one of its samples.
    """
    nodes: dict[int, _Node] = {}
    ignored_sources = []
    for rank, source in enumerate(sources):
        nodes_by_key: dict[object, _Node] = {}
        nodes_by_value = {
            value: nodes_by_key.setdefault(normalize_identifier(value), (rank, value))
            for value in sorted(set(source.values.values()))
        }
        source_nodes = {index: nodes_by_value[value] for index, value in source.values.items()}
        edges = {(nodes[index], node) for index, node in source_nodes.items() if index in nodes}
        roots = find_roots(edges)
        if _is_non_grouping_source(edges, roots):
            ignored_sources.append(source.name)
            continue
        components = defaultdict(list)
        for node, root in roots.items():
            components[root].append(node)
        representatives = {root: min(members) for root, members in components.items()}
        nodes = {
            index: representatives[roots[node]] if node in roots else node
            for index, node in (source_nodes | nodes).items()
        }
    return {
        index: (sources[rank].name, value) for index, (rank, value) in nodes.items()
    }, ignored_sources


def normalize_identifier(value: str) -> tuple[str, ...]:
    """Return a comparison key for `value` that ignores case, separators and leading zeros.

    For example, P-007 and p7 have equal keys.
    """
    return tuple(token.lstrip("0") for token in _TOKEN.findall(value.casefold())) or (value,)


def _is_non_grouping_source(edges: set[tuple[_Node, _Node]], roots: Mapping[_Node, _Node]) -> bool:
    """Return whether a source's `edges` would merge most existing groups into one component.

    Such a source is a category (WLI and NBI) or a counter that restarts for each patient (visit 1).
    """
    groups, values = {group for group, _ in edges}, {value for _, value in edges}
    max_component_size = max(Counter(roots[group] for group in groups).values(), default=0)
    is_nested = len(edges) == len(groups) and len(values) > 1
    return not is_nested and max_component_size > max(len(groups) / 2, 1)
