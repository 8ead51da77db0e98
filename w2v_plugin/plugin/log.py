"""Adjusts hydra's logging: a file that takes any text, and a terminal that gets the essentials."""

from __future__ import annotations

import logging
import logging.config
import os
import sys
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf, open_dict

from w2v_plugin.train.terminal import TerminalHandler

logger = logging.getLogger(__name__)


def set_up_log(cfg: Any, overrides: Sequence[str]) -> None:
    """Call in hydra's folder. fairseq applies `job_logging_cfg` again in the first rank."""
    if not cfg.get("job_logging_cfg"):
        return
    settings: Any = OmegaConf.to_container(cfg.job_logging_cfg)
    handlers = settings.get("handlers", {})
    files = [handler for handler in handlers.values() if "filename" in handler]
    for file in files:
        file.update(filename=os.path.abspath(file["filename"]), errors="backslashreplace")
        file.setdefault("encoding", "utf-8")
    shows_bar = bool(files) and "console" in handlers and _wants_bar(cfg.common, overrides)
    if shows_bar:
        handlers["console"] = {"class": f"{TerminalHandler.__module__}.{TerminalHandler.__name__}"}
        if cfg.common.log_format in (None, "tqdm"):
            cfg.common.log_format = "json"
        logging.config.dictConfig(settings)
        logger.info(f"the whole log is in {files[0]['filename']}")
    with open_dict(cfg):
        cfg.job_logging_cfg = settings


def _wants_bar(common: Any, overrides: Sequence[str]) -> bool:
    """A YAML file's `log_format` is that of the log file. One that is typed is meant to be seen."""
    typed = any(word.lstrip("+").startswith("common.log_format=") for word in overrides)
    plain = common.no_progress_bar or (typed and common.log_format != "tqdm")
    return sys.stdout.isatty() and not plain
