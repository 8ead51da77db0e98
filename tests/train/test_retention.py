"""The `keep_` options leave exactly the files that they describe, however often a run resumes."""

from types import SimpleNamespace

import numpy as np
import pytest

from w2v_plugin.run.save_dir import Saved, SaveDir
from w2v_plugin.run.saving import Retention


@pytest.mark.parametrize("seed", range(30))
def test_the_kept_files_are_those_of_the_whole_history(tmp_path, seed):
    draw = np.random.default_rng(seed)
    epoch, interval, keep = draw.integers(1, 5, 3).tolist()
    sign, spared = draw.choice([-1, 1]), draw.choice([-1, 6])
    options = SimpleNamespace(
        **dict.fromkeys(
            ["keep_last_epochs", "keep_interval_updates", "keep_best_checkpoints"], keep
        ),
        no_epoch_checkpoints=False,
        save_interval=1,
        save_interval_updates=interval,
        keep_interval_updates_pattern=spared,
        best_checkpoint_metric="wer",
        maximize_best_checkpoint_metric=sign < 0,
    )
    folder, written, scores = SaveDir(str(tmp_path), "-a"), {}, draw.integers(96, 101, 25)
    retention = Retention(folder, options)
    for update in range(1, 25):
        now = Saved("run", -(-update // epoch), update, float(scores[update]))
        for _ in range(draw.integers(1, 3)):  # a rerun may save the same update again
            for path in retention.claim(now, not update % epoch):
                path.touch()
                written[path] = now
            retention.prune()
            if draw.random() < 0.3:
                retention = Retention(folder, options)
                retention.adopt({path: written[path] for path in folder.files()})

    def kept(pattern):
        return sorted(written[path].updates for path in tmp_path.glob(f"checkpoint{pattern}-a.pt"))

    intervals = range(interval, 25, interval)
    always = [update for update in intervals if spared > 0 and not update % spared]
    assert kept("_*") == sorted(always + [x for x in intervals if x not in always][-keep:])
    assert kept("[0-9]*") == list(range(epoch, 25, epoch))[-keep:]
    assert kept(".best*") == sorted(sorted(range(24, 0, -1), key=lambda x: sign * scores[x])[:keep])
