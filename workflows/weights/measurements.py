"""RUN/metrics: the latest results of validate and test, and which weights and data they are of."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ...core.files import read_json, write_json
from ...core.run.checkpoint import run_state
from ...core.run.folder import RunFolder

#: A DataModule's arguments that change no metric, but for the path, which the card names.
_NO_EFFECT = ("path", "batch_size", "num_workers", "cache_dir")


def _data_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return (config.get("data") or {}).get("init_args", {})


def _data_name(config: Mapping[str, Any]) -> str:
    return PurePath(str(_data_settings(config).get("path") or "its own data")).name


def _identity(checkpoint: Mapping[str, Any]) -> list[Any]:
    """A run that went back has had other weights at the same step."""
    state = run_state(dict(checkpoint))
    return [state.get("run_id"), len(state.get("changes", [])), checkpoint["global_step"]]


def _finite(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def record(
    run: RunFolder,
    verb: str,
    values: Mapping[str, float],
    checkpoint: Mapping[str, Any],
    config: Mapping[str, Any],
    settings: Mapping[str, Any],
    was_trained_on: bool = False,
) -> None:
    """``config`` and the model's ``settings`` are those of the measurement, which may differ from the training's."""
    trained, limits = checkpoint.get("hyper_parameters", {}), config["trainer"]
    is_plain = not was_trained_on and all(settings.get(name, value) == value for name, value in trained.items())
    before, now = (_data_settings(one) for one in (checkpoint.get("litrig", {}).get("config", {}), config))
    is_plain &= all(now.get(name, value) == value for name, value in before.items() if name not in _NO_EFFECT)
    is_plain &= limits["limit_val_batches" if verb == "validate" else "limit_test_batches"] is None
    write_json(run.metrics / f"{verb}.json", _finite(values))
    source = {"checkpoint": _identity(checkpoint), "data": _data_name(config), "whole_and_as_trained": is_plain}
    write_json(run.metrics / f"{verb}.source.json", source)


def measured(run: RunFolder, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """By verb, the ``values`` and the ``data``'s name of what was measured on this very checkpoint."""
    ours = checkpoint.get("litrig", {})
    found = dict(ours.get("metrics", {}))
    for verb in ("test", "validate"):
        source = read_json(run.metrics / f"{verb}.source.json") if run.root.is_dir() else {}
        if source.get("whole_and_as_trained") and source["checkpoint"] == _identity(checkpoint):
            found[verb] = {"data": source["data"], "values": read_json(run.metrics / f"{verb}.json")}
    during = {name: v for name, v in run_state(dict(checkpoint)).get("metrics", {}).items() if name.startswith("val")}
    if during and "validate" not in found:
        found["fit"] = {"data": _data_name(ours.get("config", {})), "values": _finite(during)}
    return found
