"""Turns an ONNX export into a static page that transcribes in the browser.

The page must open from a disk too, where a browser lets it read nothing but classic scripts. So
`index.html` holds our code, and the model and the runtime lie beside it as scripts of base64.

An export calls `get_runtime`, `check_size` and `write`, in that order. `get_runtime` takes the path
of --web-runtime or None, and comes before the model is loaded, so that it fails early.
"""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path

import jinja2

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.errors import InputError
from w2v_plugin.export.web_runtime import PACKAGE, Runtime, get_runtime
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.text.vocabulary import Vocabulary

__all__ = ["MAIN", "OWNED", "Runtime", "check_size", "get_runtime", "write"]

MAIN = "index.html"  # it makes the other files usable, so it is put in place last
_LICENCE = "onnxruntime-LICENSE.txt"
# Glob patterns of all that `write` leaves. A part is named after its content, so --overwrite has to
# remove those of an earlier export.
OWNED = (MAIN, _LICENCE, "w2v-part-*.js")

_SOURCES = Path(__file__).with_name("page")
_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"
_PART_BYTES = 6_000_000  # 8 MB as base64
# A browser's largest array. It is also half of WebAssembly's memory, and a minute needs the rest.
_LARGEST_MODEL = 2_000_000_000


def check_size(checkpoint: Checkpoint, source: str | Path, int8: bool) -> None:
    """Refuses a model that a browser cannot hold. Call it before the graph is traced."""
    weights = sum(weight.numel() for weight in checkpoint.weights.values())
    _refuse_if_large(weights * (1 if int8 else 4), source, int8 or weights > _LARGEST_MODEL)


def _refuse_if_large(size: int, source: str | Path, at_its_smallest: bool) -> None:
    if size > _LARGEST_MODEL:
        way_out = "Use a smaller model, or --to sherpa-onnx." if at_its_smallest else "Add --int8."
        raise InputError(
            f"{source}: its weights take {size / 1e9:.1f} GB, and a browser holds at most "
            f"{_LARGEST_MODEL / 1e9:.0f} GB. {way_out}"
        )


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path, runtime: Runtime) -> None:
    """Replaces all files in `folder` with the page. Call it last, but before writing a README.

    The folder has a checked `model.onnx` that takes `audio`, perhaps with `model.onnx.data`.
    """
    files = {**runtime, **_graph_and_weights(folder)}
    for file in list(folder.iterdir()):
        file.unlink()
    settings = {
        "files": [_write_parts(name, content, folder) for name, content in files.items()],
        "symbols": symbol_texts(vocabulary),
    }
    (folder / MAIN).write_text(json.dumps(settings), "utf-8")


def _graph_and_weights(folder: Path) -> dict[str, bytes]:
    """Returns the model with its weights apart, which spares the browser a whole copy of them."""
    import onnx

    model = onnx.load(folder / _GRAPH)
    (weights := folder / _WEIGHTS).write_bytes(b"")
    onnx.external_data_helper.convert_model_to_external_data(model, location=_WEIGHTS)
    onnx.save(model, folder / _GRAPH)
    del model
    _refuse_if_large(weights.stat().st_size, "the model", at_its_smallest=True)
    return {name: (folder / name).read_bytes() for name in (_GRAPH, _WEIGHTS)}


def _write_parts(name: str, content: bytes, folder: Path) -> dict[str, object]:
    """Writes a file as scripts, and returns what the page needs to put it together."""
    parts = []
    for start in range(0, len(content), _PART_BYTES):
        part = content[start : start + _PART_BYTES]
        # No cache can then mix the parts of two exports.
        parts.append(f"w2v-part-{hashlib.sha256(part).hexdigest()[:16]}.js")
        script = b'document.currentScript.part = "%b";\n' % base64.b64encode(part)
        (folder / parts[-1]).write_bytes(script)
    return {"name": name, "size": len(content), "parts": parts}
