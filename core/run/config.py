"""Nested configs, as config.yaml and the presets hold them."""

from collections.abc import Iterator


def flattened(config: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields a config's values under their names on the command line, such as model.lr."""
    if isinstance(config, dict):
        for name, item in config.items():
            yield from flattened(item, prefix if name == "init_args" else f"{prefix}{name}.")
    else:
        yield prefix.rstrip("."), config
