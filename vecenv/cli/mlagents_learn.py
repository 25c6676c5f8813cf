"""`vecenv mlagents-learn`: ML-Agents' own trainer, with vecenv's env manager."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
import sys
import traceback
from types import SimpleNamespace

import numpy as np
import torch


def _bridge_versions() -> None:
    """ML-Agents 1.1 was written for NumPy 1.23, and for the exporter that torch had before 2.9."""
    vars(np).setdefault("float", float)
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    importlib.import_module("vecenv.compat.mlagents")  # its error says what to install
    from mlagents.trainers import training_status

    # With NumPy 2 its rewards stay float32, which would cut short the file that --resume reads.
    training_status.json = SimpleNamespace(load=json.load, dump=functools.partial(json.dump, default=float))


def learn(arguments: list[str]) -> None:
    _bridge_versions()
    from mlagents.trainers import learn as trainer

    from vecenv.compat.mlagents import SubprocessEnvManager

    trainer.parser.prog = "vecenv mlagents-learn"
    options = trainer.parse_command_line(arguments)
    log_dir = os.path.join(options.checkpoint_settings.run_logs_dir, "vecenv")
    trainer.SubprocessEnvManager = functools.partial(SubprocessEnvManager, log_dir=log_dir)
    try:
        trainer.run_cli(options)
    except (
        ValueError,
        TypeError,
        OSError,
    ):  # these are no mistakes in our flags, so they keep their tracebacks
        traceback.print_exc()
        sys.exit(1)
