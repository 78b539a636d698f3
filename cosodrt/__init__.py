"""Co-salient object detection, from PyTorch to ONNX to TensorRT."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cosodrt.errors import CosodrtError

if TYPE_CHECKING:
    from cosodrt.loading import load
    from cosodrt.runtime.pipeline import Pipeline
    from cosodrt.runtime.predictions import Maps, Prediction
    from cosodrt.runtime.state import GroupState

# ONNX Runtime sends telemetry to Microsoft unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.5.0"
__all__ = ["CosodrtError", "GroupState", "Maps", "Pipeline", "Prediction", "load"]

_HOMES = {
    "load": "loading",
    "GroupState": "runtime.state",
    "Pipeline": "runtime.pipeline",
    **dict.fromkeys(("Maps", "Prediction"), "runtime.predictions"),
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'cosodrt' has no attribute '{name}'")
    return getattr(importlib.import_module(f"cosodrt.{_HOMES[name]}"), name)
