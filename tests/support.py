"""Tiny models, a toy language of tones, and the real training command."""

import gc
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch

from w2v_plugin.encoders.architecture import Wav2VecArchitecture

ROOT = Path(__file__).parents[1]
RELEASES = ROOT / "tests/releases"  # files that each release wrote; never rewrite them
BIN = Path(sys.executable).parent
QUICK_XLA = "--xla_backend_optimization_level=0"  # tiny models take longer to compile than to run
LETTERS = "abcde|"
CONVOLUTIONS = ((16, 10, 5), *[(16, 3, 2)] * 4, *[(16, 2, 2)] * 2)


def tiny_architecture(kind="base"):
    large = kind == "large"
    return Wav2VecArchitecture(
        conv_layers=CONVOLUTIONS,
        extractor_norm="layer" if large else "group",
        conv_bias=large,
        pre_norm=large,
        dim=32,
        ffn_dim=64,
        layers=2,
        heads=2,
        pos_kernel=16,
        pos_groups=4,
    )


def write_pretrained(path, kind="base"):
    """A random pre-trained checkpoint, made by stock fairseq, that stock can also fine-tune."""
    from fairseq.models.wav2vec.wav2vec2 import Wav2Vec2Config, Wav2Vec2Model
    from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
    from omegaconf import OmegaConf

    sizes = tiny_architecture(kind)
    config = Wav2Vec2Config(
        _name="wav2vec2",
        conv_feature_layers=str(list(CONVOLUTIONS)),
        extractor_mode="layer_norm" if kind == "large" else "default",
        conv_bias=sizes.conv_bias,
        layer_norm_first=sizes.pre_norm,
        encoder_embed_dim=sizes.dim,
        encoder_ffn_embed_dim=sizes.ffn_dim,
        encoder_layers=sizes.layers,
        encoder_attention_heads=sizes.heads,
        conv_pos=sizes.pos_kernel,
        conv_pos_groups=sizes.pos_groups,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        weights = Wav2Vec2Model(config).state_dict()
        for weight in weights.values():  # so that norms and biases are not all ones and zeros
            weight += 0.05 * torch.randn_like(weight)
    task = AudioPretrainingConfig(
        _name="audio_pretraining", data="gone", normalize=kind == "large", tpu=False
    )
    cfg = {
        name: OmegaConf.to_container(OmegaConf.structured(part), enum_to_str=True)
        for name, part in (("model", config), ("task", task))
    }
    history = {
        "criterion_name": "",
        "optimizer_name": "",
        "lr_scheduler_state": {},
        "num_updates": 0,
    }
    state = {
        "cfg": {**cfg, "criterion": None, "lr_scheduler": None},
        "model": weights,
        "optimizer_history": [history],
    }
    torch.save({**state, "extra_state": {"train_iterator": {"epoch": 1}}}, path)
    return path


def speak(text, rng, rate=16000):
    """Each symbol is a tone of its own pitch, with a short pause after it."""
    pieces = [np.zeros(int(rng.integers(rate // 20, rate // 10)))]
    for symbol in text:
        clock = np.arange(int(rate * rng.uniform(0.10, 0.14))) / rate
        pitch = 300 * 1.55 ** LETTERS.index(symbol)
        pieces += [0.4 * np.sin(2 * np.pi * pitch * clock), np.zeros(rate // 25)]
    wave = np.concatenate(pieces)
    return (wave + rng.normal(0, 0.003, len(wave))).astype(np.float32)


def write_split(folder, name, texts, seed=0):
    """`texts` are strings of LETTERS."""
    rng, rows = np.random.default_rng(seed), [str(folder)]
    for number, text in enumerate(texts):
        wave = speak(text, rng)
        soundfile.write(folder / f"{name}{number}.wav", wave, 16000)
        rows.append(f"{name}{number}.wav\t{len(wave)}")
    (folder / f"{name}.tsv").write_text("\n".join(rows) + "\n")
    (folder / f"{name}.ltr").write_text("".join(" ".join(text) + "\n" for text in texts))


def write_corpus(folder, train=24, valid=7, seed=0):
    """A data folder with splits `train` and `valid` of clips from 0.4 to 1.7 s."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    def sentence():
        words = (
            rng.choice(list(LETTERS[:-1]), rng.integers(1, 5)) for _ in range(rng.integers(1, 3))
        )
        return "".join("".join(word) + "|" for word in words)

    for name, count in (("train", train), ("valid", valid)):
        write_split(folder, name, [sentence() for _ in range(count)], seed)
    (folder / "dict.ltr.txt").write_text("".join(f"{symbol} 1\n" for symbol in LETTERS))
    return folder


@dataclass
class Run:
    status: int
    output: str
    save_dir: Path

    def logged(self, tag, at_start=False):
        """The JSON lines of `train_inner`, `train` or a validation split, with plain keys.

        They are those after an update, or else those `at_start`, before the first.
        """
        lines = re.findall(rf"\[{tag}\]\[INFO\] - (\{{.*\}})", self.output)
        found = [
            {key.removeprefix(f"{tag}_"): float(value) for key, value in json.loads(line).items()}
            for line in lines
        ]
        return [line for line in found if (line.get("num_updates") == 0) == at_start]

    def state(self, name="checkpoint_last.pt"):
        return torch.load(self.save_dir / name, weights_only=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options):
    """The start of a command line for CPU ranks on loopback."""
    where = options or ("--master-port", str(free_port()))
    return [BIN / "torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", str(ranks), *where]


def train_command(data, model, save_dir, *overrides, recipe="demo", ranks=1):
    """Small fp32 batches on the CPU, logged at every update. Later overrides win."""
    settings = {}
    for override in (
        "device=cpu",
        "common.bf16=false",
        "common.log_interval=1",
        "dataset.max_tokens=64000",
        "dataset.num_workers=1",
        "optimization.max_update=4",
        f"distributed_training.distributed_world_size={ranks}",
        f"task.data={data}",
        f"model.w2v_path={model}",
        f"checkpoint.save_dir={save_dir}",
        f"hydra.run.dir={save_dir}/hydra",
        *overrides,
    ):
        settings[override.partition("=")[0]] = override
    program = [*(torchrun(ranks) if ranks > 1 else []), BIN / "fairseq-hydra-train"]
    return [*program, "--user-dir", "w2v_plugin", "--config-name", recipe, *settings.values()]


def environment(**changes):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    changes = {"XLA_FLAGS": QUICK_XLA, **changes}
    return {**os.environ, **loopback, **{name: str(value) for name, value in changes.items()}}


_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.calls", __name__])


def default_signals():
    """A child inherits what pytest ignores: SIGHUP under `nohup`, SIGINT after a script's `&`."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _enter(command, log, cwd, env, prelude, called):
    from fairseq_cli import hydra_train

    from tests import calls

    gc.freeze()  # or each full collection walks, and so copies, all that the server imported
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    default_signals()
    if called:
        calls.skip_composing()
    if prelude:
        prelude()
    sys.argv = command
    hydra_train.cli_main()


class Job:
    """A running command.

    `fairseq-hydra-train` is forked from a process that has imported it, which saves seconds a
    test, unless `fresh` is set. `prelude` runs in the fork first, to inject a fault.
    A `called` one takes its recipe ready-made from that process too.
    """

    def __init__(
        self, command, save_dir, cwd=None, env=None, fresh=False, prelude=None, called=False
    ):
        self.save_dir, self._folder = Path(save_dir), tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command, env = [str(word) for word in command], environment(**(env or {}))
        cwd = cwd or self._folder.name
        fresh |= "device=gpu" in command  # CUDA does not survive a fork
        with self._log.open("w") as log:
            if fresh or not command[0].endswith("fairseq-hydra-train"):
                self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, env=env)
            else:
                self.process = _FORKS.Process(
                    target=_enter, args=(command, self._log, cwd, env, prelude, called)
                )
                self.process.start()

    def status(self):
        process = self.process
        return process.poll() if isinstance(process, subprocess.Popen) else process.exitcode

    def wait_for(self, text=None, timeout=900):
        """Until the output holds `text`; without one, until the end."""
        deadline = time.monotonic() + timeout
        while self.status() is None and not (text and text in self._log.read_text()):
            if time.monotonic() > deadline:
                self.process.terminate()
                raise AssertionError(f"no end after {timeout} s:\n{self._log.read_text()[-5000:]}")
            time.sleep(0.02)
        output = self._log.read_text()
        assert not text or text in output, output[-5000:]
        return output

    def finish(self, check=True):
        output = self.wait_for()
        assert not check or self.status() == 0, output[-5000:]
        return Run(self.status(), output, self.save_dir)


def start(data, model, save_dir, *overrides, recipe="demo", ranks=1, **options):
    command = train_command(data, model, save_dir, *overrides, recipe=recipe, ranks=ranks)
    return Job(command, save_dir, called=True, **options)


def train(*arguments, check=True, ranks=1, launcher=False, env=None, **options):
    """Trains to the end, in a process for each rank. Other arguments are as for `start`.

    Ranks are forked with the variables that torchrun would set, unless the `launcher` is wanted.
    """
    if ranks == 1 or launcher or "device=gpu" in arguments:
        return start(*arguments, ranks=ranks, env=env, **options).finish(check)
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    data, model, save_dir, *overrides = arguments
    overrides.insert(0, f"distributed_training.distributed_world_size={ranks}")
    places = ({**(env or {}), **world, "RANK": n, "LOCAL_RANK": n} for n in range(ranks))
    jobs = [start(data, model, save_dir, *overrides, env=place, **options) for place in places]
    runs = [job.finish(check) for job in jobs]
    return Run(max(x.status for x in runs), "".join(x.output for x in runs), runs[0].save_dir)


def execute(command, save_dir, check=True, **options):
    return Job(command, save_dir, **options).finish(check)
