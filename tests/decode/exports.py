"""Exports of the tiny model, and edits to them."""

import pytest

from w2v_plugin.cli.main import main


def export(model, out, *options, to="onnx"):
    assert main(["export", str(model), str(out), "--to", to, *options]) == 0
    return out


def edit_graph(folder, **metadata):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(folder / "model.onnx")
    known = {x.key: x.value for x in model.metadata_props} | metadata
    onnx.helper.set_model_props(model, {k: str(v) for k, v in known.items() if v is not None})
    onnx.save(model, folder / "model.onnx")
