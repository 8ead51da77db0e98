"""Adapts an English speech recogniser to Italian, and shows its errors before and after.

It runs `w2v prepare` and `w2v train` as you would, and prints each command.
"""

from __future__ import annotations

import argparse
import csv
import hashlib
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from prompts import MAX_SECONDS, choose_splits, fetch_prompts

from w2v_plugin.checkpoints.kept_lm import find_kept_lm
from w2v_plugin.cli.main import main as w2v
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name
from w2v_plugin.prepare.destination import file_names
from w2v_plugin.progress import audio_progress

MODEL = "facebook/wav2vec2-base-960h"
EXAMPLES = 5
# Settings that scoring has to know too, so each has an option in place of an override.
OWN_SETTINGS = {"task.data": "--data", "checkpoint.save_dir": "--out", "model.w2v_path": "--model"}
TIME = "2m"
WRITTEN = ".demo.sha256"  # in --out: the files that the demo wrote, as sha256sum lists them


class Scores(NamedTuple):
    pairs: list[tuple[str, str]]  # each clip's reference and hypothesis, in lower case
    seen: frozenset[int]  # the rows whose sentences are in the training text or the language model
    faults: list[str]  # of the clips that could not be read


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device",
        type=recipe_name,
        choices=DEVICE_NAMES,
        default="cpu",
        help="tpu is torch-xla, on the device that PJRT_DEVICE names (default: cpu)",
    )
    add("--compile", action="store_true", help="train with torch.compile")
    add(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="your own speech: a prepared folder, or anything that `w2v prepare` reads",
    )
    add("--model", default=MODEL, help=f"a checkpoint, a folder or a hub name (default: {MODEL})")
    add("--out", type=Path, default=Path("runs/demo"), metavar="FOLDER", help="default: runs/demo")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--time", default=TIME, help="to train for (default: %(default)s)")
    length("--updates", type=int, metavar="N", help="to train for, whatever the time")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="passed to `w2v train`")
    args = parser.parse_intermixed_args(argv)
    if args.updates is not None and args.updates < 1:
        parser.error("--updates must be 1 or more")
    for override in args.overrides:
        key, equals, _ = override.lstrip("+").partition("=")
        if not equals and not key.startswith("~"):
            parser.error(f"{override!r} is not KEY=VALUE")
        if key in OWN_SETTINGS:
            parser.error(f"use {OWN_SETTINGS[key]} in place of {key}")
    return args


def checksum(out: Path, file: Path) -> str:
    return f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(out)}"


def note_as_ours(out: Path, files: Sequence[Path]) -> None:
    with (out / WRITTEN).open("a", encoding="utf-8") as record:
        record.writelines(f"{checksum(out, file)}\n" for file in files)


def require_ours(out: Path, files: Sequence[Path]) -> None:
    """Raises unless each file that exists is just as the demo wrote it, and so may be replaced."""
    record = out / WRITTEN
    ours = record.read_text("utf-8").splitlines() if record.exists() else []
    if others := [str(x) for x in files if x.exists() and checksum(out, x) not in ours]:
        raise InputError(
            f"The demo would replace {', '.join(others)}, which it did not write or which changed "
            "since. Move that away, or choose another --out."
        )


def prepared_files(data: Path) -> list[Path]:
    return [data / name for name in file_names(sorted(x.stem for x in data.glob("*.ltr")))]


def prepare_data(source: Path | None, out: Path) -> Path:
    """The folder to train on: the source if it is prepared already, or else `out`/data."""
    if source is not None and (source / "dict.ltr.txt").is_file():
        return source
    data = out / "data"
    require_ours(out, prepared_files(data))
    if source is None:
        source = out / "prompts.csv"
        require_ours(out, [source])
        clips = fetch_prompts("it", out / "prompts")
        splits = choose_splits([text for _, text in clips])
        with source.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file)
            table.writerow(("audio", "text", "split"))
            table.writerows((*clip, split) for clip, split in zip(clips, splits, strict=True))
        note_as_ours(out, [source])
    command = ["prepare", str(source), str(data), "--max-seconds", str(MAX_SECONDS), "--overwrite"]
    show(["w2v", *command])
    if w2v(command):
        raise InputError(
            "The data could not be prepared. Run `w2v prepare` with the options that it needs, "
            "and give the folder that it writes to --data."
        )
    note_as_ours(out, [file for file in prepared_files(data) if file.exists()])
    return data


def transcribe(model: str, data: Path, device: str, lm: Path | None = None) -> Scores | None:
    """Transcribes the validation clips. Returns None for a model that writes no text.

    `lm` is the language model that training has kept, if that is to be used.
    """
    from w2v_plugin.checkpoints.load import load_checkpoint
    from w2v_plugin.checkpoints.seen import training_labels
    from w2v_plugin.corpus.split import load_held_out
    from w2v_plugin.decode.evaluation import evaluate
    from w2v_plugin.decode.recognizer import Recognizer
    from w2v_plugin.decode.scoring import find_overlaps

    if load_checkpoint(model).vocabulary is None:
        return None
    # A TPU serves one process at a time, and the training needs it.
    device = "cuda" if device == "gpu" else "cpu"
    recognizer = Recognizer.load(model, device=device, lm=None if lm else False)
    split = load_held_out(data, "valid", "ltr", None, recognizer.sample_rate)
    training = training_labels(model, data, ["ltr"])
    overlaps = find_overlaps([split], recognizer.vocabulary, training, recognizer.decoder)
    seconds = split.samples.sum() / recognizer.sample_rate
    with audio_progress("Transcribing", seconds) as bar:
        result = evaluate(recognizer, split, bar.update)
    pairs = [(clip.reference.lower(), clip.hypothesis.lower()) for clip in result.clips]
    return Scores(pairs, overlaps["valid"].rows, result.faults)


def train(args: argparse.Namespace, data: Path, checkpoints: Path) -> None:
    command = ["train", str(data), "--model", args.model, "--out", str(checkpoints)]
    command += ["--device", args.device, *["--time", args.time] * (args.updates is None)]
    if args.compile:
        command.append("model.compile=true")
    if args.updates is not None:
        command.append(f"optimization.max_update={args.updates}")
    command += args.overrides
    show(["w2v", *command])
    program = Path(sys.executable).with_name("w2v")
    if status := subprocess.run([program, *command]).returncode:
        raise InputError(f"Training stopped with status {status}. Its last lines are above.")


def error_rates(pairs: Sequence[tuple[str, str]]) -> str:
    from w2v_plugin.decode.scoring import Errors, character_errors, total, word_errors

    def rate(count: Callable[[str, str], Errors]) -> float:
        return total(count(*pair) for pair in pairs).percent

    return f"WER {rate(word_errors):5.1f}%   CER {rate(character_errors):5.1f}%"


def print_examples(results: dict[str, Scores]) -> None:
    references = [reference for reference, _ in results["after"].pairs]
    # Spread over the split, and chosen without a look at the results.
    fitting = [i for i, text in enumerate(references) if 20 <= len(text) <= 80]
    candidates = fitting or list(range(len(references)))
    for index in candidates[:: max(1, len(candidates) // EXAMPLES)][:EXAMPLES]:
        print(f"  spoken:  {references[index]}")
        for name, scores in results.items():
            print(f"  {name + ':':<8} {scores.pairs[index][1]}")
        print()


def print_scores(results: dict[str, Scores]) -> None:
    """Prints the rates on all clips, and on those whose sentences are new to every model."""
    clips = max(len(scores.pairs) for scores in results.values())
    print(f"On {clips} held-out clips:")
    for name, scores in results.items():
        print(f"  {name:<8} {error_rates(scores.pairs)}")
    if faults := [*results.values()][-1].faults:
        print(f"Unreadable clips, whose words count as errors: {len(faults)}. {faults[0]}")
    seen = {row for scores in results.values() for row in scores.seen}
    place = "the training text" + " or the language model" * ("with LM" in results)
    print(f"Sentences also in {place}: {len(seen)} of {clips}")
    if len(seen) == clips:
        print("There is no rate without them.")
    elif seen:
        print("Without them:")
        for name, scores in results.items():
            new = [pair for row, pair in enumerate(scores.pairs) if row not in seen]
            print(f"  {name:<8} {error_rates(new)}")


def show(command: Sequence[str]) -> None:
    print(f"$ {shlex.join(command)}", flush=True)


def heading(title: str) -> None:
    print(f"\n== {title} ==", flush=True)


def run(args: argparse.Namespace) -> None:
    heading("1/4 Preparing the data")
    data = prepare_data(args.data, args.out)

    heading(f"2/4 Scoring {args.model}")
    results: dict[str, Scores] = {}
    if before := transcribe(args.model, data, args.device):
        results["before"] = before
        print_scores(results)
    else:
        print("It has no alphabet yet, so it gives no text.")

    heading("3/4 Training")
    last = args.out / "checkpoints" / "checkpoint_last.pt"
    if last.exists():
        print(f"Resuming from {last}. To start afresh, delete its folder or change --out.")
    start = time.monotonic()
    train(args, data, last.parent)
    minutes = (time.monotonic() - start) / 60

    # The last checkpoint, because the best one was picked by these very clips.
    heading(f"4/4 Scoring {last}")
    after = transcribe(str(last), data, args.device)
    assert after is not None  # training gives a model its alphabet
    results["after"] = after
    kept = find_kept_lm(last)
    if kept and (searched := transcribe(str(last), data, args.device, kept[0])):
        results["with LM"] = searched
    print()
    print_examples(results)
    print_scores(results)
    if kept:
        print("The language model's two weights were tuned on these clips.")
    print(f"\nTraining took {minutes:.1f} min. To try the model on a recording:")
    show(["w2v", "transcribe", str(last), "RECORDING"])


def main(argv: Sequence[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
