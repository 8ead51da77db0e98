"""`w2v doctor`: whether this machine trains correctly (`checks`), and how fast (`speed`).

Both need nothing from outside, and yield their `Finding`s as they make them. They train in
other processes, which report to them in lines of JSON.
"""

from __future__ import annotations

import importlib.metadata
import json
import logging
import platform
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from w2v_plugin import __version__

_PACKAGES = "torch triton torch-xla libtpu fairseq hydra-core numpy soundfile av"
REPORT_FACTS = {  # the settings that give a run a `FactPrinter`
    "+hydra.job_logging.handlers.facts.class": f"{__name__}.FactPrinter",
    "hydra.job_logging.root.handlers": "[console,facts]",
}


class Finding(NamedTuple):
    """One line of the doctor's report."""

    topic: str
    text: str
    passed: bool = True


def describe_machine() -> Iterator[Finding]:
    """Yields the system and the versions of the libraries, for a bug report."""
    yield Finding("system", f"{platform.platform()}, Python {platform.python_version()}")
    yield Finding("versions", ", ".join([f"w2v_plugin {__version__}", *_versions()]))


def _versions() -> Iterator[str]:
    for name in _PACKAGES.split():
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {name}"


class FactPrinter(logging.Handler):
    """Prints, as JSON, the `facts` that some of a run's log records carry."""

    def emit(self, record: logging.LogRecord) -> None:
        if facts := getattr(record, "facts", None):
            print(f"facts: {json.dumps(facts)}", flush=True)


def json_lines(output: str, tag: str) -> list[dict[str, Any]]:
    """Returns the JSON objects that follow `tag` in a process's output."""
    return [json.loads(line) for line in re.findall(re.escape(tag) + r" (\{.*\})", output)]


def reported(output: str, name: str) -> list[Any]:
    """Returns each value that a run has reported for the fact of this name."""
    return [facts[name] for facts in json_lines(output, "facts:") if name in facts]


def describe_run(output: str) -> Iterator[Finding]:
    """Yields what a run has chosen, and a fault for each tuned kernel that it had to do without."""
    for line in reported(output, "setup"):
        yield Finding("run", line)
    for fault in dict.fromkeys(reported(output, "fault")):
        yield Finding("kernels", fault, passed=False)
