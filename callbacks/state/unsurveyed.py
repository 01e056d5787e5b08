"""What a survey does not reach: generators in outer scopes, and the insides of libraries' objects."""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from ...core.errors import first_line
from ...core.lightning_internals import is_lightnings
from ...core.messages import warn
from ...core.run.plain import is_generator, is_installed, revive
from .survey import Survey


def closure_of(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            variables[name] = cell.cell_contents
    return variables


def outer_generators(found: Survey) -> dict[str, Any]:
    """Finds the random generators among the globals, class attributes and closures of the user's code."""
    scopes: dict[str, Mapping[str, Any]] = {}
    for path, attribute in found.objects.items():
        value = getattr(attribute.value, "__func__", None) if inspect.ismethod(attribute.value) else attribute.value
        for code in [value] if inspect.isfunction(value) else type(value).__mro__:
            home = code.__module__
            if home in sys.modules and not is_installed(home):
                scopes[home] = vars(sys.modules[home])
                scopes |= {code.__qualname__: vars(code)} if isinstance(code, type) else {path: closure_of(code)}
    return {
        f"{scope}:{name}": value
        for scope, variables in scopes.items()
        for name, value in variables.items()
        if is_generator(value)
    }


def held_states(found: Survey, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """Returns, by path, the ``state_dict`` of each held object such as a GradScaler or a second optimizer."""
    return {path: holder.state_dict() for path, holder in _holders(found, optimizers).items()}


def restore_held_states(found: Survey, optimizers: Sequence[Optimizer], states: Mapping[str, Any]) -> None:
    for path, holder in _holders(found, optimizers).items():
        if path not in states:
            continue
        try:
            _load(holder, revive(states[path], holder.state_dict()))
        except (ValueError, RuntimeError, KeyError) as error:
            warn(f"The saved state of {path} does not load ({first_line(error)}), so this resume may differ.")


def _holders(found: Survey, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """``optimizers`` are the Trainer's, which Lightning saves."""
    objects = {path: attribute.value for path, attribute in found.objects.items() if "." in path}
    for number, optimizer in enumerate(optimizers):
        if type(optimizer).state_dict is Optimizer.state_dict:  # a wrapper, as in SAM, then leaves out its inner one
            objects |= {f"optimizer{number}.{name}": value for name, value in vars(optimizer).items()}
    seen = set(map(id, optimizers))
    holders = {}
    for path, value in objects.items():
        if id(value) not in seen and _hides_its_state(value):
            seen.add(id(value))
            holders[path] = value
    return holders


def _hides_its_state(value: object) -> bool:
    kind = type(value)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    is_saved_elsewhere = isinstance(value, nn.Module | LRScheduler | Dataset | Iterable)
    is_hidden = isinstance(value, Optimizer) or is_installed(kind.__module__)
    return is_hidden and not is_saved_elsewhere and not any(map(is_lightnings, kind.__mro__))


def _load(holder: Any, state: Any) -> None:
    if not isinstance(holder, Optimizer) or type(holder).load_state_dict is not Optimizer.load_state_dict:
        holder.load_state_dict(state)
        return
    # torch would put new objects in place of these two, which a wrapper may share.
    groups, moments = holder.param_groups, holder.state
    holder.load_state_dict(state)
    for group, loaded in zip(groups, holder.param_groups, strict=True):
        group.update(loaded)
    moments.update(holder.state)
    holder.param_groups, holder.state = groups, moments
