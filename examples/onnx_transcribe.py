"""Transcribes WAV files with onnxruntime alone: no PyTorch, and no w2v_plugin.

w2v export checkpoints/checkpoint_best.pt served --to onnx
python examples/onnx_transcribe.py served speech.wav
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import wave
from itertools import groupby
from pathlib import Path

import numpy as np

UNSPOKEN = re.compile(r"<pad>|</?s>|<\|.+\|>")  # the blank, and control tokens
BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # part of a letter that has no word piece


def read_wav(path: Path, rate: int) -> np.ndarray:
    """Of shape (1, samples), from -1 to 1."""
    advice = f"Convert it: ffmpeg -i IN -ar {rate} -ac 1 OUT.wav"
    try:
        with wave.open(str(path)) as file:
            layout = file.getframerate(), file.getnchannels(), file.getsampwidth()
            data = file.readframes(file.getnframes())
    except (wave.Error, EOFError, OSError) as error:
        sys.exit(f"{path}: {error}. {advice}")
    if layout != (rate, 1, 2):
        sys.exit(f"{path} is not 16-bit mono at {rate} Hz. {advice}")
    return np.frombuffer(data, "<i2").astype(np.float32)[None] / 32768


def read_spellings(path: Path) -> dict[int, bytes]:
    """Each output's share of the text, in UTF-8. A word piece carries its own space."""
    tokens = json.loads(path.read_text(encoding="utf-8"))
    space = " " if " " in tokens else "|"

    def spell(token: str) -> bytes:
        if byte := BYTE.fullmatch(token):
            return bytes.fromhex(byte[1])
        return b" " if token == space else b"" if UNSPOKEN.fullmatch(token) else token.encode()

    return {number: spell(token) for token, number in tokens.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe WAV files with onnxruntime.")
    parser.add_argument("folder", type=Path, help="from `w2v export --to onnx`")
    parser.add_argument("audio", type=Path, nargs="+")
    args = parser.parse_args()

    # ONNX Runtime reports to Microsoft unless it finds this as it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(args.folder / "model.onnx")
    if session.get_inputs()[0].name != "audio":
        sys.exit("This model takes filterbanks, which transformers' feature extractor makes.")
    rate = int(session.get_modelmeta().custom_metadata_map["sample_rate"])
    spellings = read_spellings(args.folder / "vocab.json")
    for path in args.audio:
        logits = session.run(None, {"audio": read_wav(path, rate)})[0][0]
        symbols = (symbol for symbol, _ in groupby(logits.argmax(-1).tolist()))
        print(*b"".join(spellings[symbol] for symbol in symbols).decode(errors="replace").split())


if __name__ == "__main__":
    main()
