"""Keeps the latest results of validate and test in RUN/metrics, with the weights and data that they are of."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ...core.files import read_json, write_json
from ...core.run.checkpoint import model_info, run_state
from ...core.run.folder import RunFolder
from ...core.secrets import without_credentials, without_secrets

#: The DataModule's arguments that may differ from training's. The card names the path, and the rest change no metric.
_MAY_DIFFER = ("path", "batch_size", "num_workers", "cache_dir")


def _data_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return (config.get("data") or {}).get("init_args", {})


def _data_name(config: Mapping[str, Any]) -> str:
    return PurePath(without_credentials(str(_data_settings(config).get("path") or "its own data"))).name


def _weights_identity(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Tells checkpoints apart. The step alone does not, since a run that was rolled back passes it twice."""
    state = run_state(checkpoint)
    return [state.get("run_id"), len(state.get("changes", [])), checkpoint["global_step"]]


def _finite(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _is_unchanged(before: Mapping[str, Any], now: Mapping[str, Any], ignored: tuple[str, ...] = ()) -> bool:
    before = without_secrets(dict(before))
    now = without_secrets(dict(now))
    return all(now.get(name, value) == value for name, value in before.items() if name not in ignored)


def record(
    run: RunFolder,
    verb: str,
    values: Mapping[str, float],
    checkpoint: Mapping[str, Any],
    config: Mapping[str, Any],
    settings: Mapping[str, Any],
    was_trained_on: bool = False,
) -> None:
    """Saves the results of ``verb``, which is validate or test, and whether they are fit for a model card.

    ``config`` and the model's ``settings`` are those of the measurement, which may differ from the training's.
    """
    training_data = _data_settings(model_info(checkpoint).get("config", {}))
    batch_limit = config["trainer"]["limit_val_batches" if verb == "validate" else "limit_test_batches"]
    is_representative = (
        not was_trained_on
        and batch_limit is None
        and _is_unchanged(checkpoint.get("hyper_parameters", {}), settings)
        and _is_unchanged(training_data, _data_settings(config), _MAY_DIFFER)
    )
    write_json(run.metrics / f"{verb}.json", _finite(values))
    source = {
        "checkpoint": _weights_identity(checkpoint),
        "data": _data_name(config),
        "whole_and_as_trained": is_representative,
    }
    write_json(run.metrics / f"{verb}.source.json", source)


def measurements_of(run: RunFolder, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what was measured on this very checkpoint: for each verb, the ``values`` and the name of the ``data``.

    Without a result of validate, the last validation during training stands under "fit".
    """
    info = model_info(checkpoint)
    measurements = dict(info.get("metrics", {}))
    for verb in ("test", "validate"):
        source = read_json(run.metrics / f"{verb}.source.json") if run.root.is_dir() else {}
        if source.get("whole_and_as_trained") and source["checkpoint"] == _weights_identity(checkpoint):
            measurements[verb] = {"data": source["data"], "values": read_json(run.metrics / f"{verb}.json")}
    logged = run_state(checkpoint).get("metrics", {})
    last_validation = {name: value for name, value in logged.items() if name.startswith("val")}
    if last_validation and "validate" not in measurements:
        measurements["fit"] = {"data": _data_name(info.get("config", {})), "values": _finite(last_validation)}
    return measurements
