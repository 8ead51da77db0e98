"""The manual: its commands, with a tiny model for the real one, its links and its length."""

import os
import re
import shlex

import numpy as np
import pympi
import pytest
import soundfile

from tests.support import BIN, ROOT, execute, speak
from w2v_plugin import Recognizer, __version__
from w2v_plugin.cli.main import main

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIELD = ["ab cd ea", "dab ce", "bead ac", "cab ed"]


@pytest.fixture
def recordings(tmp_path, monkeypatch):
    rng, folder = np.random.default_rng(0), tmp_path / "recordings"
    folder.mkdir()
    for number in range(20):
        words = ["".join(rng.permutation(list("abcde"))[:3]) for _ in range(2)]
        soundfile.write(folder / f"{number}.wav", speak("|".join(words) + "|", rng), 16000)
        (folder / f"{number}.txt").write_text(" ".join(words))
    soundfile.write(tmp_path / "new.wav", speak("bad|ace|", rng), 16000)
    (tmp_path / "field").mkdir()
    for number, words in enumerate(FIELD):
        wave = speak(words.replace(" ", "|") + "|", rng)
        soundfile.write(tmp_path / f"field/{number}.wav", wave, 16000)
    monkeypatch.chdir(tmp_path)


def test_from_a_folder_of_recordings_to_a_transcript(pretrained, recordings, tmp_path, capsys):
    (block,) = re.findall(r"```sh\n(w2v prepare.*?)```", (ROOT / "README.md").read_text(), re.S)
    block = block.replace("\\\n", "").replace(
        "facebook/wav2vec2-base-960h", str(pretrained["base"])
    )
    block = block.replace("--time 15m", "--time 15m optimization.max_update=4")
    for program, *arguments in map(shlex.split, block.splitlines()):
        if arguments[0] != "train":  # which takes over its process
            assert main(arguments) == 0
        else:
            execute([BIN / program, *arguments], tmp_path, cwd=tmp_path)
    output = capsys.readouterr().out
    recognizer = Recognizer.load("checkpoints/checkpoint_best.pt")
    heard = recognizer.transcribe("new.wav").text
    assert (recognizer.decoder is not None) == ("Without the language model" in output)
    assert "WER " in output and output.splitlines()[-1] == f"new.wav\t{heard}"


def correct_drafts(folder):
    """Does what the reader is told to: one true utterance a file, of which one is unclear."""
    for number, words in enumerate([*FIELD[:-1], "cab xxx"]):
        draft = pympi.Eaf(path := str(folder / f"{number}.eaf"))
        draft.remove_all_annotations_from_tier("utterances")
        seconds = soundfile.info(f"field/{number}.wav").duration
        draft.add_annotation("utterances", 0, int(1000 * seconds), words)
        draft.to_file(path)


@pytest.mark.slow
def test_the_walkthrough(pretrained, recordings, tmp_path):
    page = (ROOT / "docs/walkthrough.md").read_text()
    page = page.replace("facebook/wav2vec2-base-960h", str(pretrained["base"]))
    page = page.replace("--time 15m", "--time 15m optimization.max_update=4")
    page = page.replace('time="15m"', 'time="15m", overrides="optimization.max_update=2"')
    env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page, re.S):
        if "xls-r" not in block:  # which is for an accelerator
            command = ["bash", "-ec"] if language == "sh" else [BIN / "python", "-c"]
            output = execute([*command, block], tmp_path, cwd=tmp_path, env=env).output
        if "--output-dir drafts" in block:
            correct_drafts(tmp_path / "drafts")
            before = {x.name: x.read_text() for x in (tmp_path / "data").glob("*.*")}
    after = {name: (tmp_path / "data" / name).read_text() for name in before}
    assert after["train.wrd"].splitlines() == [*before["train.wrd"].splitlines(), *FIELD[:-1]]
    assert all(after[name] == before[name] for name in ("valid.tsv", "valid.ltr"))
    assert "round 2 trains on from checkpoints/checkpoint_best.pt" in output
    assert "round1/checkpoint_best.pt" in (tmp_path / "report.html").read_text()
    for folder in ("from-python", "sweep/0/checkpoints", "sweep/1/checkpoints"):
        assert (tmp_path / folder / "checkpoint_best.pt").exists()
    models = "checkpoints/round1/checkpoint_best.pt", "my-model"
    trained, exported = (Recognizer.load(model, lm=False) for model in models)
    assert exported.transcribe("new.wav").text == trained.transcribe("new.wav").text


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*MANUAL, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_every_page_that_the_code_names_exists():
    for folder in ("w2v_plugin", "config", "examples", "benchmarks", "offline"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".yaml", ".sbatch"):
                for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
                    assert (ROOT / page).exists(), f"{path} names {page}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_has_at_most_15000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 15_000


def test_the_changelog_opens_with_this_version():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert __version__.startswith(f"{newest}.")
