"""Writes the README.md of an export."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...core.messages import figure
from ...core.protocols.trained import HasUsageExample
from ...core.run.checkpoint import ModelInfo, Origin, class_name, class_path, is_our_model

_LOAD_EXAMPLE = "litrig.workflows.load(FOLDER, model_class)"
_HEADINGS = {
    "test": "The whole test split",
    "validate": "The whole validation split",
    "fit": "The last validation during training, on a fixed sample",
}


@dataclass
class Contents:
    """What an export holds."""

    weight_count: int
    #: The library that opens it besides litrig: transformers or peft.
    library: str | None = None
    #: Why transformers does not, for a model of a kind that it might.
    obstacle: str = ""

    @property
    def remark(self) -> str:
        if self.library == "peft":
            return "It is an adapter, which peft's `AutoPeftModelForCausalLM` opens together with its base."
        if self.library:
            return "It also opens in transformers' `AutoModelForCausalLM`."
        return f"It does not open in transformers. {self.obstacle}" if self.obstacle else ""


def model_card(info: ModelInfo, model_class: type | None, contents: Contents) -> str:
    """Returns the card's Markdown. ``info`` is the ``litrig`` part of the export's config.json."""
    base = Origin(name=info["settings"].get("pretrained", ""), is_hub_model=False)
    # Of a base in a folder, there is no revision.
    base["is_hub_model"] = bool(contents.library and info["settings"].get("revision"))
    origin = base if base["is_hub_model"] else info.get("started_from") or base
    precision = "bf16" if info["bf16"] else "full precision"
    paragraphs = [
        _front_matter(origin, contents.library),
        f"# {class_name(info['model_class'])}",
        f"{contents.weight_count:,} weights in {precision}, after {info['step']:,} training steps with litrig.",
    ]
    if origin["name"]:
        paragraphs.append(f"Training started from the weights of {_code(origin['name'])}, whose licence may apply.")
    paragraphs.append("\n".join(f"    {line}" for line in _usage_example(model_class).splitlines()))
    if contents.remark:
        paragraphs.append(contents.remark)
    paragraphs += ["## Metrics", *_metrics_section(info["metrics"], info["bf16"])]
    settings = [(_code(name), _code(value)) for name, value in info["settings"].items() if value is not None]
    paragraphs += ["## Settings", _table(("setting", "value"), settings)]
    return "\n\n".join(paragraphs) + "\n"


def _front_matter(origin: Origin, library: str | None) -> str:
    """Returns the YAML header that the Hub reads."""
    lines = [f"library_name: {library or 'litrig'}"]
    if library:
        lines.append("pipeline_tag: text-generation")
    if origin["is_hub_model"]:
        lines.append(f"base_model: {json.dumps(origin['name'])}")
    return "\n".join(["---", *lines, "tags:", "- litrig", "---"])


def _usage_example(model_class: type | None) -> str:
    if model_class is None or not isinstance(model_class, HasUsageExample):
        return _LOAD_EXAMPLE
    # A command that is inherited from one of litrig's models would not find a user's subclass.
    author = next(base for base in model_class.__mro__ if "usage_example" in vars(base))
    if is_our_model(class_path(author)) and not is_our_model(class_path(model_class)):
        return _LOAD_EXAMPLE
    return model_class.usage_example


def _metrics_section(metrics: Mapping[str, Any], bf16: bool) -> list[str]:
    if not metrics:
        return ["None were measured for these weights."]
    paragraphs = ["Measured before the weights were rounded to bf16."] if bf16 else []
    for verb, measurement in metrics.items():
        paragraphs.append(f"{_HEADINGS[verb]}, of {_code(measurement['data'])}:")
        paragraphs += _metric_tables(measurement["values"])
    return paragraphs


def _metric_tables(values: Mapping[str, float | None]) -> list[str]:
    """Returns a table of metrics. Those whose names end in a horizon, as in val/mae/60, get a second one."""
    plain = []
    by_metric: dict[str, dict[str, str]] = defaultdict(dict)
    for name, value in values.items():
        text = "n/a" if value is None else figure(value)
        metric, _, horizon = name.rpartition("/")
        if horizon.isdecimal():
            by_metric[metric][horizon] = text
        else:
            plain.append((_code(name), text))
    tables = [_table(("metric", "value"), plain)]
    if by_metric:
        horizons = list(dict.fromkeys(horizon for cells in by_metric.values() for horizon in cells))
        rows = [
            [_code(metric), *(cells.get(horizon, "") for horizon in horizons)] for metric, cells in by_metric.items()
        ]
        tables.append(_table(("by horizon", *horizons), rows))
    return tables


def _table(header: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def _code(value: object) -> str:
    """Quotes a value as code, so that a user's text, such as a relation's name, cannot break out of a table's cell."""
    return "`" + re.sub(r"[`|\s]+", " ", str(value)) + "`"
