"""Makes a launch of training little more than a call. Only the server that forks runs imports it.

Most of a tiny run is hydra's composing of its recipe, so the server composes the usual one once.
"""

import sys
import tempfile
from pathlib import Path

import torch._dynamo  # noqa: F401  (these take seconds to import)
from fairseq_cli import hydra_train
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from w2v_plugin.checkpoints.run_state import History
from w2v_plugin.run.progress import draw

RECIPE, DEVICES = "demo", ("device=cpu", "device=tpu")
_compose = ConfigLoaderImpl.load_configuration
_composed = {}


def _remember(loader, **request):
    for device in DEVICES:
        _composed[RECIPE, device] = _compose(loader, **{**request, "overrides": [device]})
    raise SystemExit


def _recall(loader, **request):
    """Applies the overrides to this process's copy, as hydra would after composing."""
    parsed = OverridesParser.create().parse_overrides(request["overrides"])
    groups, settings = loader.split_by_override_type(parsed)
    key = request["config_name"], *(x.input_line for x in groups)
    sweeps = request["run_mode"] != RunMode.RUN or any(x.is_sweep_override() for x in parsed)
    if sweeps or key not in _composed:
        return _compose(loader, **request)
    cfg = _composed.pop(key)
    loader._apply_overrides_to_config(settings, cfg)
    for x in settings:
        cfg.hydra.overrides["hydra" if x.is_hydra_override() else "task"].append(x.input_line)
    return cfg


def skip_composing():
    ConfigLoaderImpl.load_configuration = _recall


def _warm_up():
    argv, sys.argv = sys.argv, ["", "--user-dir", "w2v_plugin", "--config-name", RECIPE]
    ConfigLoaderImpl.load_configuration = _remember
    try:
        hydra_train.cli_main()
    except SystemExit:
        assert _composed
    finally:
        sys.argv, ConfigLoaderImpl.load_configuration = argv, _compose
    with tempfile.TemporaryDirectory() as folder:  # for matplotlib's fonts
        draw(History(), Path(folder, "curves.png"))


_warm_up()
