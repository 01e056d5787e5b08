"""Hyperparameters that are no plain values."""

import argparse
import dataclasses
import enum
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from litrig import workflows
from litrig.core import UserError
from tests.stock import Net, Project


class Shade(enum.Enum):
    DARK = "dark"


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    shade: Shade


def odd_settings(width=8):
    return {
        "rate": np.float32(0.01),
        "args": argparse.Namespace(width=width, tags={"a"}),
        "config": OmegaConf.create({"width": 8, "again": "${width}", "text": r"\${oc.env:HOME}"}),
        "shape": Shape(8, Shade.DARK),
        "folder": Path("somewhere"),
        "weights": np.arange(3),
    }


class Configured(Net):
    def __init__(self, rate, args, config, shape, folder, weights):
        super().__init__()
        self.save_hyperparameters()
        self.widths = args.width, config.width, shape.width


def test_hyperparameters_of_many_types_come_back_with_no_code_run():
    project = Project(lambda: Configured(**odd_settings()))
    project.assert_resumes(every=7, in_validation=False)
    project.fit("run")
    plain = torch.load("run/checkpoints/last.ckpt", weights_only=True)["hyper_parameters"]
    assert plain["args"]["width"] == 8 and plain["shape"]["shade"] == "dark" and plain["folder"] == "somewhere"
    assert Configured.load_from_checkpoint("run/checkpoints/last.ckpt").widths == (8, 8, 8)
    loaded = workflows.load("run", Configured).hparams
    assert np.array_equal(loaded.pop("weights"), np.arange(3))
    assert dict(loaded) == {name: value for name, value in odd_settings().items() if name != "weights"}
    assert type(loaded["rate"]) is np.float32
    with pytest.raises(UserError, match=r"model\.args"):
        Project(lambda: Configured(**odd_settings(width=9))).fit("run")


def test_a_network_and_a_partial_among_the_hyperparameters():
    class Injected(Net):
        def __init__(self, net, make_optimizer, out_dir):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.head = net

    folders = (f"logs/2026-01-01_10-00-{second:02d}" for second in range(60))
    project = Project(lambda: Injected(nn.Linear(8, 4), partial(torch.optim.Adam, lr=0.1), next(folders)))
    project.assert_resumes(every=7, in_validation=False)
    project.fit("run")
    with pytest.raises(UserError, match="was given objects as net"):
        workflows.load("run", Injected)
