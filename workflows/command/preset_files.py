"""Config files, and the presets that ship with litrig."""

from pathlib import Path

import yaml

from ...core.errors import UserError, first_line, require
from ...core.run.config import flattened

_FOLDER = Path(__file__).parents[1] / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find_config(name: str) -> Path:
    """Returns the file that ``--config NAME`` means: a file of that name, else a preset."""
    if Path(name).is_file():
        return Path(name)
    if name in preset_names():
        return _FOLDER / f"{name}.yaml"
    raise UserError(f"{name} is neither a file nor a preset. The presets are: {', '.join(preset_names())}.")


def is_inline(config: str) -> bool:
    """Returns whether a config is written out in place of a file's name, as LightningCLI allows."""
    return config.lstrip().startswith("{")


def read_flat(config: str) -> dict[str, object]:
    """Returns the values of a config file, or of an inline config, under their names on the command line."""
    try:
        content = yaml.safe_load(config if is_inline(config) else Path(config).read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{config} is no YAML file: {first_line(error)}.") from error
    require(isinstance(content, dict | None), f"{config} is no config: it has no options by name.")
    return dict(flattened(content or {}))


def presets(name: str | None = None) -> str:
    """Returns the presets with a line on each or, given a name, that preset's YAML."""
    if name is not None:
        return find_config(name).read_text(encoding="utf-8").rstrip()
    names = preset_names()
    width = max(map(len, names)) + 2
    return "\n".join(f"{name:<{width}}{_summary(name)}" for name in names)


def _summary(name: str) -> str:
    """Returns the comment with which a preset begins."""
    return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
