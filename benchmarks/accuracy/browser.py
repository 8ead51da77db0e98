"""The exported page in Chromium, opened from the disk, beside `w2v transcribe`."""

from __future__ import annotations

import argparse
import contextlib
import operator
import shutil
import tempfile
import time
from pathlib import Path

import jiwer
import psutil
import soundfile
import soxr

from benchmarks.accuracy.english import english_prompts, join_clips, w2v
from benchmarks.summary import table
from w2v_plugin.errors import InputError

_JOINED_SECONDS = 90
_CD_RATE = 44100
_POLL = 200  # milliseconds


def browser(args: argparse.Namespace) -> bool:
    """The exported page in Chromium: its text beside ours, its speed and its memory."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise InputError("This check needs Chromium on PATH.")
    prompts = [path for path, _ in english_prompts(args)]
    with tempfile.TemporaryDirectory(dir=args.out) as name:
        folder = Path(name)
        join_clips(prompts, folder / "joined.wav", _JOINED_SECONDS)
        groups = {
            "Prompts, 8 kHz WAV": prompts,
            "As 44.1 kHz FLAC": [
                _at_cd_rate(x, folder / f"{n}.flac") for n, x in enumerate(prompts)
            ],
            "Joined": [folder / "joined.wav"],
        }
        w2v(args.out / "export.log", "export", args.model, folder / "page", "--to", "web")
        rows, agrees = [], True
        for group, paths in groups.items():
            command = "transcribe", args.model, *paths, "--no-lm", "--fp32", "--format", "jsonl"
            records = w2v(args.out / "browser.log", *command)["records"]
            expected, seconds = [x["text"] for x in records], sum(x["duration"] for x in records)
            texts, loading, working, memory = in_page(program, folder / "page", paths)
            same = sum(map(operator.eq, texts, expected))
            agrees &= same == len(paths)
            cer = 100 * jiwer.cer(" ".join(expected), " ".join(texts))
            figures = f"{cer:.2f}", f"{loading:.1f}", f"{seconds / working:.2f}", f"{memory:.2f}"
            rows.append([group, f"{same} of {len(paths)}", *figures])
    header = ["", "With our text", "CER against it", "Loading, s", "Audio s/s", "Peak GB"]
    print(table(header, rows))
    return agrees


def _at_cd_rate(source: Path, target: Path) -> Path:
    audio, rate = soundfile.read(source)
    soundfile.write(target, soxr.resample(audio, rate, _CD_RATE).clip(-1, 1), _CD_RATE)
    return target


def in_page(program: str, folder: Path, paths: list[Path]) -> tuple[list[str], float, float, float]:
    """The texts, the seconds to load and to transcribe, and the tab's peak memory in GB."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(offline=True)
        peak = 0

        def seconds_until_gone(selector: str) -> float:
            nonlocal peak
            start = time.perf_counter()
            while page.locator(selector).count():
                page.wait_for_timeout(_POLL)
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        if "--type=renderer" in " ".join(process.cmdline()):
                            peak = max(peak, process.memory_info().rss)
            return time.perf_counter() - start

        page.goto((folder / "index.html").as_uri())
        loading = seconds_until_gone("#model-progress:visible")
        page.set_input_files("#files", paths)
        working = seconds_until_gone(".stop:visible")
        if failures := page.locator("[data-state=failed] header").all_inner_texts():
            raise InputError(f"The page failed: {' '.join(failures[0].split())}")
        return page.locator(".text").all_text_contents(), loading, working, peak / 1e9
