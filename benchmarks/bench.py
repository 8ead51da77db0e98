"""One invocation's settings, and the inputs that its benchmarks share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import models, processes, speech
from benchmarks.summary import Run
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICES


@dataclass(frozen=True)
class Bench:
    device: str
    precision: str
    quick: bool
    rounds: int
    compiled: bool
    model: str
    prompts: Path
    logs: Path
    scratch: Path
    tokens: int | None = None  # in place of the usual `max_tokens`

    @property
    def max_tokens(self) -> int:
        """An accelerator gets the recipes' batch."""
        return self.tokens or (320_000 if self.device == "cpu" else 3_200_000)

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"

    @property
    def xla_platform(self) -> str:
        """torch-xla has no GPU back end."""
        return "TPU" if self.device == "tpu" else "CPU"

    def process_options(self, xla: bool = False) -> dict[str, Any]:
        environment = {
            "PJRT_DEVICE": self.xla_platform,
            "JAX_PLATFORMS": self.xla_platform.lower(),
            "W2V_FORCE_PRECISION": "1",  # the peers do not fall back to fp32 either
            "PYTHONDONTWRITEBYTECODE": "",  # or every start would include compiling torch's source
        }
        return {"environment": environment, "gpu": self.device == "gpu" and not xla}

    def work(self, module: str, log: Path, xla: bool = False, **arguments: Any) -> Run:
        arguments["device"] = "xla" if xla else DEVICES[self.device]
        return processes.work(module, arguments, log, **self.process_options(xla))

    @cached_property
    def machine(self) -> Run:
        """The device's name, and its matmul rates."""
        rows = self.max_tokens // Wav2VecArchitecture().hop
        run = self.work("matmul", self.logs / "matmul.log", bf16=self.bf16, rows=rows)
        if "error" in run:
            raise InputError(f"Measuring the {self.device}'s matmul rate {run['error']}")
        return run

    @cached_property
    def corpora(self) -> dict[str, list[speech.Clip]]:
        prompts = speech.read_prompts("it", self.prompts)
        return {"short": prompts, "long": speech.join(prompts)}

    @cached_property
    def base_model(self) -> tuple[Path, Wav2VecArchitecture]:
        path = self.scratch / "base.pt"
        return path, models.write_pretrained(path, self.model)

    @cached_property
    def small_model(self) -> Path:
        path = self.scratch / "small.pt"
        models.write_pretrained(path, models.SMALL)
        return path
