"""The `config` job."""

from enformer_mm.configuration.options import PathName
from enformer_mm.files.shipped import find_config, list_shipped_configs
from enformer_mm.process import suppress_library_side_effects


@suppress_library_side_effects()
def config(name: PathName | None = None) -> str:
    """Return the Python source of the config `name`, with its `_base_` files merged in.

    Args:
        name: A config file, or the name of a shipped config.

    Returns:
        The Python source, or the names of the shipped configs, one per line, if `name` is None.
    """
    if name is None:
        return "\n".join(list_shipped_configs())
    path = find_config(name)
    from enformer_mm.configuration.loading import format_config, load_config

    cfg = load_config(path, import_plugin=False)
    cfg.pop("name")  # A saved copy derives `name` from its file name.
    return format_config(cfg).rstrip()
