"""Fine-tune wav2vec 2.0 with CTC as one static graph. docs/api.md lists the public names."""

from __future__ import annotations

import importlib
import sys
from typing import Any

__version__ = "0.3.0"

# Imported on first use, so that `w2v --help` does not wait for torch.
_HOMES = {
    "InputError": "w2v_plugin.errors",
    "Recognizer": "w2v_plugin.decode.recognizer",
    "Regularisation": "w2v_plugin.nn.regularisation",
    "finetune": "w2v_plugin.run.finetune",
    "load_model": "w2v_plugin.checkpoints.load",
}
__all__ = ["InputError", "Recognizer", "Regularisation", "finetune", "load_model"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


if "fairseq.tasks" in sys.modules:  # fairseq is importing its user dir
    importlib.import_module("w2v_plugin.plugin")
