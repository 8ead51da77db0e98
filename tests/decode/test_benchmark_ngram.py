import subprocess
import sys
from pathlib import Path

import pytest

kenlm = pytest.importorskip("kenlm")

SCRIPT = Path(__file__).parents[2] / "benchmarks/ngram.py"


@pytest.mark.parametrize("order", ["2", "3"])
def test_the_chances_of_the_next_word_sum_to_one(tmp_path, order):
    (tmp_path / "text").write_text("a b c\na b a\nb\nc c a b\n")
    command = [sys.executable, SCRIPT, "text", "lm.arpa", "--order", order]
    subprocess.run(command, cwd=tmp_path, check=True)
    model = kenlm.Model(str(tmp_path / "lm.arpa"))

    def chance(context, word):
        return 10 ** list(model.full_scores(f"{context} {word}", eos=False))[-1][0]

    for context in ("", "a", "a b", "c b", "b unseen"):
        total = sum(chance(context, word) for word in ("a", "b", "c", "</s>", "unseen"))
        assert total == pytest.approx(1, abs=1e-4)
    assert chance("a", "b") > 0.5
