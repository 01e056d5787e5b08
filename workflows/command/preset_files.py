"""Config files, and the presets that ship with litrig."""

from pathlib import Path
from typing import Any

import yaml

from ...core.errors import UserError, first_line
from ...core.run.config import flattened

_FOLDER = Path(__file__).parents[1] / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find_config(name: str) -> Path:
    """The file that ``--config NAME`` means: a file of that name, else a preset."""
    if Path(name).is_file():
        return Path(name)
    if name in preset_names():
        return _FOLDER / f"{name}.yaml"
    raise UserError(f"{name} is neither a file nor a preset. The presets are: {', '.join(preset_names())}.")


def read_flat(config: str) -> dict[str, Any]:
    """Of a file that ``--config`` names; nothing for a config that is written out in place."""
    if config.lstrip().startswith("{"):
        return {}
    try:
        return dict(flattened(yaml.safe_load(Path(config).read_bytes()) or {}))
    except yaml.YAMLError as error:
        raise UserError(f"{config} is no YAML file: {first_line(error)}.") from error


def presets(name: str | None = None) -> str:
    """The presets with a line on each or, given a name, that preset's YAML."""
    if name is not None:
        return find_config(name).read_text(encoding="utf-8").rstrip()
    summaries = {
        name: (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8").splitlines()[0] for name in preset_names()
    }
    width = max(map(len, summaries)) + 2
    return "\n".join(f"{name:<{width}}{summary.removeprefix('# ')}" for name, summary in summaries.items())
