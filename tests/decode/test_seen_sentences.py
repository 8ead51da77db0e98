"""Scored sentences that are also in the training text or in the language model."""

import gzip
import random
import re
import shutil
from itertools import pairwise

import jiwer
import pytest

from tests import support
from tests.decode.models import write_audio
from tests.decode.ngrams import write_arpa
from tests.decode.test_evaluate import clips, table_of, write_split  # noqa: F401
from tests.search.test_closed_search import BINARIES


def rates(rows):
    texts = [row["reference"] for row in rows], [row["hypothesis"] for row in rows]
    return f"WER {100 * jiwer.wer(*texts):.2f}%, CER {100 * jiwer.cer(*texts):.2f}%"


@pytest.fixture
def build_lm(w2v, tmp_path):

    def build(lines, order=3):
        (tmp_path / "text.txt").write_text("\n".join(lines))
        assert w2v("lm", tmp_path / "text.txt", tmp_path / "own.arpa", "--order", order)[0] == 0
        return tmp_path / "own.arpa"

    return build


@pytest.fixture
def seen(w2v, oracle, tmp_path):
    """Evaluates these sentences, and returns the report and the table's column `seen`."""

    def run(texts, *options):
        audio, table = write_audio(tmp_path / "a.wav", 0.1), tmp_path / "out.tsv"
        table.unlink(missing_ok=True)
        data = write_split([audio] * len(texts), texts)
        out = w2v("evaluate", oracle.folder, data, "--hypotheses", table, *options)[1]
        return out, [row.get("seen") for row in table_of(table)]

    return run


def test_the_report_counts_them_and_gives_the_rates_of_the_rest(seen, build_lm, tmp_path):
    texts = ["A B C", "B A", "CA B", "A B", "C C A", ""]
    assert "training text was not found" in seen(texts)[0]
    (tmp_path / "train.wrd").write_text("a, b c!\nB A\nA B C A\n\nAB\n")
    out, column = seen(texts, "--lm", build_lm(["b a", "ca b", "c c a b"]))
    assert column == ["training", "training,lm", "lm", "", "", ""]
    assert f"training text ({tmp_path}/train.wrd): 2 of 6\n" in out
    assert "in the language model: 2 of 6\n" in out
    assert f"Without them: {rates(table_of(tmp_path / 'out.tsv')[3:])} on 3 clips\n" in out
    assert "no rate without them" in seen(texts[:2])[0]
    out = seen(texts[2:])[0]
    assert "train.wrd): 0 of 4\n" in out and "Without them" not in out


@pytest.mark.parametrize("order", [2, 3, 5])
def test_a_model_holds_the_sentences_whose_ngrams_it_lists(seen, build_lm, tmp_path, order):
    draw = random.Random(order)
    words = "AB", "BA", "A", "CAB", "CC", "B"
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 6))) for _ in range(60)]

    def ngrams(text):
        tokens = ["<s>", *text.split(), "</s>"]
        return {tuple(tokens[max(0, n - order) : n]) for n in range(2, len(tokens) + 1)}

    known = set().union(*map(ngrams, texts[:15]))
    expected = ["lm" if ngrams(text) <= known else "" for text in texts]
    packed = tmp_path / "lm.arpa.gz"
    packed.write_bytes(gzip.compress(build_lm(texts[:15], order).read_bytes()))
    assert seen(texts, "--lm", packed)[1] == expected and "" in expected


@pytest.mark.parametrize(
    ("listed", "sentence", "other"),
    [
        ("Ab , ab Cab .", "AB AB CAB", "AB CAB AB"),
        ("AB CA 天河 山", "AB CA 天河山", "AB CA 天山"),
        ("AB CA ca\u0301b IŞIK", "AB CA CÁB ışık", "AB CA CAB ışık"),
    ],
)
def test_another_tools_model_has_its_own_case_and_words(seen, lm, listed, sentence, other):
    tokens = ["<s>", *listed.split(), "</s>"]
    bigrams = {f"{one} {two}": -0.5 for one, two in pairwise(tokens)}
    write_arpa(lm, dict.fromkeys(tokens[1:-1], -1), bigrams)
    assert seen([sentence, other], "--lm", lm)[1] == ["lm", ""]


@pytest.mark.parametrize("name", ["probing.kenlm", "trie.kenlm"])
def test_known_words_are_no_sentence_in_a_binary(seen, lm, name):
    assert "in the language model: 0 of 2" in seen(["B AC", "AB"], "--lm", BINARIES / name)[0]


def test_short_ngrams_of_letters_cannot_tell(seen, build_lm):
    out, column = seen(["AB CA", "CA"], "--lm", build_lm(["a b c a", "c a"]), "--open-vocabulary")
    assert "too short to show" in out and column == ["", ""]


def test_tuning_takes_no_account_of_them(w2v, oracle, clips, build_lm):  # noqa: F811
    """The model knows wrong labels by heart, which a heavy weight would write."""
    heard = [oracle.text(clip) for clip in clips]
    known = [" ".join(["AB CA"] * (1 + len(text.split()) // 4)) for text in heard]
    data = write_split(clips, [*known[:2], *heard[2:]], "dev")
    write_split(clips[2:], heard[2:])
    write_split(clips, [*known[:2], heard[2], known[3]], "few")
    write_split(clips, known, "known")
    options = "--lm", build_lm(known), "--open-vocabulary", "--beam", 4
    command = "evaluate", oracle.folder, data, *options, "--tune"
    leaky, clean = (w2v(*command, name)[1] for name in ("dev", "valid"))
    assert re.search("--lm-weight.*", leaky)[0] == re.search("--lm-weight.*", clean)[0]
    assert re.search("left out of the tuning.*: 2 of 4\n", leaky)
    for name, new in (("known", 0), ("few", 1)):  # as with fixed prompts
        status, _, error = w2v(*command, name)
        assert status == 1 and f"Only {new} of the 4 sentences of {name} are new" in error
        status, out, _ = w2v(*command, name, "--split", "known")
        assert status == 0 and f"Tuned on {name}: " in out and "left out of the tuning" not in out
        assert re.search(f": {new} of 4. .*all were used.*not new ones", out)


@pytest.mark.slow
def test_a_runs_summary_card_and_evaluation_agree(w2v, pretrained, build_lm, tmp_path):
    data = support.write_corpus(tmp_path / "data")
    support.write_split(data, "own", ["ab|cd|", "e|dab|", "ccc|", "ba|"], seed=1)
    support.write_split(data, "valid", ["ab|cd|", "ba|", "dd|ec|", "abcd|", "e|da|"], seed=2)
    lm = build_lm(["dd ec", "ab ba"])
    options = (
        "dataset.train_subset=own",
        f"criterion.wer_kenlm_model={lm}",
        "criterion.wer_word_score=-1",
    )
    run = support.train(data, pretrained["base"], tmp_path / "run", *options)
    model, table = run.save_dir / "checkpoint_best.pt", tmp_path / "out.tsv"

    def evaluate(folder):
        table.unlink(missing_ok=True)
        w2v(
            "evaluate",
            model,
            folder,
            "--lm",
            lm,
            "--word-score",
            -1,
            "--hypotheses",
            table,
            "--device",
            "cpu",
        )
        return table_of(table)

    rows = evaluate(data)
    said = f"training text or the language model: 3 of 5; without them {rates(rows[3:])}"
    assert said in run.output
    w2v("export", model, tmp_path / "card", "--to", "transformers")
    assert said in (tmp_path / "card/README.md").read_text()
    expected = ["training", "training", "lm", "", ""]
    assert [row["seen"] for row in rows] == expected

    # Another corpus, whose split of that name was not trained on; then the two change places.
    other = shutil.copytree(data, tmp_path / "other")
    support.write_split(other, "own", ["abcd|"])
    assert [row["seen"] for row in evaluate(other)] == expected
    for name in ("own.ltr", "own.tsv"):
        ours, theirs = (data / name).read_text(), (other / name).read_text()
        (data / name).write_text(theirs)
        (other / name).write_text(ours)
    assert [row["seen"] for row in evaluate(other)] == expected
