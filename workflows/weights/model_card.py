"""The README.md of an export."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ...core.messages import figure
from ...core.run.checkpoint import class_name

_USES = {
    "GPT": 'litrig generate FOLDER --prompt "Once"',
    "TRNTR": 'litrig generate FOLDER --prompt "Once"',
    "MusicTransformer": "litrig generate FOLDER --out piece.mid",
    "Conformer": "litrig forecast FOLDER bars.csv",
    "GraphMERT": "litrig complete FOLDER --text TEXT --head WORD --relation NAME",
}
_HEADINGS = {
    "test": "The whole test split",
    "validate": "The whole validation split",
    "fit": "The last validation during training, on a fixed sample",
}


def _code(value: object) -> str:
    """A user's text, such as a relation's name, stays text in a table's cell."""
    return "`" + re.sub(r"[`|\s]+", " ", str(value)) + "`"


def _table(first: str, rows: Mapping[str, object]) -> list[str]:
    return [f"| {first} | value |", "|---|---|", *(f"| {_code(name)} | {value} |" for name, value in rows.items()), ""]


def _metric_tables(values: Mapping[str, str]) -> list[str]:
    """Those whose names end in a horizon, as in val/mae/60, get a table with a column for each."""
    plain, by_name = {}, defaultdict[str, dict[str, str]](dict)
    for name, value in values.items():
        metric, _, horizon = name.rpartition("/")
        if horizon.isdecimal():
            by_name[metric][horizon] = value
        else:
            plain[name] = value
    horizons = list(dict.fromkeys(horizon for own in by_name.values() for horizon in own))
    rows = [["by horizon", *horizons], ["---"] * (1 + len(horizons))]
    rows += [[_code(metric), *(own.get(horizon, "") for horizon in horizons)] for metric, own in by_name.items()]
    return _table("metric", plain) + ([*(f"| {' | '.join(row)} |" for row in rows), ""] if by_name else [])


def model_card(export: Mapping[str, Any], parameters: int, is_gpt2: bool) -> str:
    """From the ``litrig`` part of an export's config.json."""
    kind = class_name(export["model_class"])
    library = ["library_name: transformers", "pipeline_tag: text-generation"] if is_gpt2 else ["library_name: litrig"]
    base = export.get("started_from") or {"name": export["settings"].get("pretrained"), "is_hub_model": False}
    library += [f"base_model: {json.dumps(base['name'])}"] if base["is_hub_model"] else []
    lines = ["---", *library, "tags:", "- litrig", "---", "", f"# {kind}", ""]
    precision = "bf16" if export["bf16"] else "full precision"
    lines += [f"{parameters:,} weights in {precision}, after {export['step']:,} training steps with litrig.", ""]
    if base["name"]:
        lines += [f"Training started from the weights of {_code(base['name'])}, whose licence may apply.", ""]
    lines += ["    " + _USES.get(kind, "litrig.workflows.load(FOLDER, model_class)"), ""]
    if is_gpt2:
        lines += ["It also opens in transformers' `AutoModelForCausalLM`.", ""]
    lines += ["## Metrics", ""]
    if not export["metrics"]:
        lines += ["None were measured for these weights.", ""]
    elif export["bf16"]:
        lines += ["Measured before the weights were rounded to bf16.", ""]
    for verb, measured in export["metrics"].items():
        values = {name: "n/a" if v is None else figure(v) for name, v in measured["values"].items()}
        lines += [f"{_HEADINGS[verb]}, of {_code(measured['data'])}:", "", *_metric_tables(values)]
    settings = {name: _code(value) for name, value in export["settings"].items() if value is not None}
    return "\n".join([*lines, "## Settings", "", *_table("setting", settings)])
