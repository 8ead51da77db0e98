"""Turns an ONNX export into a static page that transcribes in the browser.

The page must open from a disk too, where a browser lets it read nothing but classic scripts. So
`index.html` holds our code, and the model and the runtime lie beside it as scripts of base64.

An export calls `get_runtime`, `check_size` and `write`, in that order. `get_runtime` takes the path
of --web-runtime or None, and comes before the model is loaded, so that it fails early.
"""

from __future__ import annotations

import base64
import hashlib
import unicodedata
from collections.abc import Callable
from pathlib import Path

import jinja2
import numpy as np

from w2v_plugin.audio import samples
from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.decode import transcript, windows, word_times
from w2v_plugin.errors import MIN_SAMPLE_RATE, InputError
from w2v_plugin.export.web_runtime import PACKAGE, Runtime, get_runtime
from w2v_plugin.search.pieces import UNSPOKEN_MARK
from w2v_plugin.text.vocabulary import BYTE_PIECE, UNSPACED_SCRIPT, Vocabulary, written

__all__ = ["MAIN", "OWNED", "Runtime", "check_size", "get_runtime", "write"]

MAIN = "index.html"  # it makes the other files usable, so it is put in place last
_LICENCE = "onnxruntime-LICENSE.txt"
# Glob patterns of all that `write` leaves. A part is named after its content, so --overwrite has to
# remove those of an earlier export.
OWNED = (MAIN, _LICENCE, "w2v-part-*.js")

_SOURCES = Path(__file__).with_name("page")
_PAGE_SCRIPTS = "shared.js frames.js recordings.js transcript.js recognizer.js app.js"
_WORKER_SCRIPTS = "shared.js samples.js windows.js worker.js"
_CODE_POINTS = 0x40000  # no letter lies beyond
_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"
_PART_BYTES = 6_000_000  # 8 MB as base64
# A browser's largest array. It is also half of WebAssembly's memory, and a minute needs the rest.
_LARGEST_MODEL = 2_000_000_000


def check_size(checkpoint: Checkpoint, source: str | Path, int8: bool) -> None:
    """Refuses a model that a browser cannot hold. Call it before the graph is built."""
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
    settings = _settings(checkpoint, vocabulary)
    settings["files"] = {name: _write_parts(content, folder) for name, content in files.items()}
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_SOURCES), autoescape=True)
    templates.filters["digest"] = _digest
    # As JSON from Jinja, no symbol can end the script.
    constants = templates.from_string(
        '"use strict";\nconst SETTINGS = {{ settings | tojson }};\n'
        "const WORKER = {{ worker | tojson }};\n"
    ).render(settings=settings, worker=_joined(_WORKER_SCRIPTS))
    script, style = constants + _joined(_PAGE_SCRIPTS), _joined("style.css")
    for name in (MAIN, _LICENCE):
        template = templates.get_template(name)
        text = template.render(script=script, style=style, licence=_LICENCE, package=PACKAGE)
        (folder / name).write_text(text + "\n", "utf-8")


def _joined(names: str) -> str:
    return "\n".join((_SOURCES / name).read_text("utf-8") for name in names.split())


def _digest(text: str) -> str:
    """Returns the name by which a Content-Security-Policy allows an inline script or style."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _settings(checkpoint: Checkpoint, vocabulary: Vocabulary) -> dict[str, object]:
    """Returns the model's sizes and alphabet, and the constants that the page shares with us."""
    architecture, rule = checkpoint.architecture, vocabulary.post_process
    pieces = {"before": word_times.BEFORE, "after": word_times.AFTER, "held": word_times.HELD}
    return {
        "sampleRate": checkpoint.sample_rate,
        "lowestRate": MIN_SAMPLE_RATE,
        "hop": architecture.hop,
        "receptiveField": architecture.receptive_field,
        "steps": architecture.steps,
        "symbols": [_added_by(index, vocabulary) for index in range(len(vocabulary))],
        "blank": vocabulary.blank,
        "bar": vocabulary.bar if rule == "letter" else None,
        "pieces": pieces if rule == "sentencepiece" else None,
        "mix": {
            "seconds": samples.WINDOW_SECONDS,
            "compared": samples.SAMPLES_COMPARED,
            "inverted": samples.INVERTED,
            "upright": samples.UPRIGHT,
        },
        "windows": {
            "longestWhole": windows.LONGEST_WHOLE,
            "size": windows.WINDOW,
            "overlap": windows.OVERLAP,
            "agreement": windows.AGREEMENT,
            "longSilence": windows.LONG_SILENCE,
            "margin": windows.SILENCE_MARGIN,
            "span": windows.SPAN,
            "quiet": windows.QUIET,
        },
        "cues": {
            "width": transcript.LINE_WIDTH,
            "longest": transcript.LONGEST_CUE,
            "pause": transcript.PAUSE,
            "linger": transcript.LINGER,
        },
        "patterns": {
            "space": _character_class(str.isspace),
            "wide": _character_class(lambda x: unicodedata.east_asian_width(x) in "WF"),
            "unspaced": UNSPACED_SCRIPT.pattern.replace("p{", "p{Script="),
            "unspokenMark": UNSPOKEN_MARK.pattern,
        },
    }


def _added_by(index: int, vocabulary: Vocabulary) -> str | int | None:
    """Returns what a symbol adds to a text: a string, a byte of UTF-8, or None if it is silent."""
    symbol, rule = vocabulary.symbols[index], vocabulary.post_process
    if not vocabulary.is_spoken(index):
        return None
    is_byte = rule == "sentencepiece" and BYTE_PIECE.fullmatch(symbol)
    return int(symbol[3:5], 16) if is_byte else written(symbol, rule)


def _character_class(belongs: Callable[[str], bool]) -> str:
    """Returns a JavaScript pattern for a kind of character that only Python can tell."""
    found = [belongs(chr(code)) for code in range(_CODE_POINTS)]
    edges = np.flatnonzero(np.diff(found, prepend=False, append=False)).reshape(-1, 2)
    return "[" + "".join(rf"\u{{{start:x}}}-\u{{{stop - 1:x}}}" for start, stop in edges) + "]"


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


def _write_parts(content: bytes, folder: Path) -> dict[str, object]:
    """Writes a file as scripts, and returns what the page needs to put it together."""
    parts = []
    for start in range(0, len(content), _PART_BYTES):
        part = content[start : start + _PART_BYTES]
        # No cache can then mix the parts of two exports.
        parts.append(f"w2v-part-{hashlib.sha256(part).hexdigest()[:16]}.js")
        script = b'self.base64 = "%b";\n' % base64.b64encode(part)
        (folder / parts[-1]).write_bytes(script)
    return {"size": len(content), "parts": parts}
