"""Traversal of nested dicts, lists and tuples, such as configs and checkpoint contents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def iter_preorder[T](root: T, get_children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield `root` and its descendants, depth first.

    A node's children are listed after it has been yielded, so the caller may mutate the node in
    place.
    """
    yield root
    for child in list(get_children(root)):
        yield from iter_preorder(child, get_children)


def iter_nodes(root: Any) -> Iterator[tuple[Any, Any]]:
    """Yield `(key, node)` for every container and leaf in `root`, parents first.

    `key` is the nearest enclosing dict key, so the items of a list have the list's key. It is None
    at the top level. `root` may be an mmengine `Config`.
    """
    return iter_preorder((None, getattr(root, "_cfg_dict", root)), _get_keyed_children)


def iter_dicts(root: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in `root`, at any depth, parents first."""
    return (node for _, node in iter_nodes(root) if isinstance(node, dict))


def map_nodes(convert: Callable[[Any], Any], root: Any) -> Any:
    """Return a copy of `root` with `convert` applied to every leaf and container, children first.

    Each container is passed to `convert` as a built-in dict, list or tuple of converted children.
    """
    if isinstance(root, Mapping):
        return convert({key: map_nodes(convert, value) for key, value in root.items()})
    if isinstance(root, list | tuple):
        items = [map_nodes(convert, item) for item in root]
        return convert(items if isinstance(root, list) else tuple(items))
    return convert(root)


def _get_keyed_children(entry: tuple[Any, Any]) -> Iterable[tuple[Any, Any]]:
    key, node = entry
    if isinstance(node, dict):
        return node.items()
    return [(key, item) for item in node] if isinstance(node, list | tuple) else ()
