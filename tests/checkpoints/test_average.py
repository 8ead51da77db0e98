"""`w2v average` and the model card, on the checkpoints of a real run."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from tests.checkpoints.builders import write_transformers
from tests.checkpoints.test_hub import COMMIT, NAME, hub  # noqa: F401
from tests.support import BIN, RELEASES, ROOT, execute, train
from w2v_plugin import load_model
from w2v_plugin.checkpoints.native import write_state

KEEP = "checkpoint.save_interval_updates=1", "optimization.lr=[0.05]", "optimization.max_update=5"


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_transformers(folder / "base *one*")
    (folder / "base *one*/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    options = *KEEP, "checkpoint.best_checkpoint_metric=loss"
    return train(corpus, f"'{folder}/base *one*'", folder / "out", *options)


def numbered(run):
    return {int(x.stem.split("_")[-1]): x for x in run.save_dir.glob("checkpoint_*_*.pt")}


def assert_is_mean(path, sources):
    models = [torch.load(source, weights_only=True)["model"] for source in sources]
    ours = load_model(path).state_dict()
    assert ours.keys() == models[0].keys()
    for name, weight in ours.items():
        expected = torch.stack([model[name] for model in models]).double().mean(0)
        torch.testing.assert_close(weight.double(), expected, rtol=1e-6, atol=1e-9)
    assert any(not torch.equal(ours[name], models[0][name]) for name in ours)


@pytest.mark.slow
def test_the_last_the_best_and_named_checkpoints(w2v, run, tmp_path):
    files = numbered(run)
    losses = {int(line["num_updates"]): line["loss"] for line in run.logged("valid")}
    best = sorted(losses, key=losses.get)[:2]
    for name, arguments, updates in (
        ("last.pt", [run.save_dir, "--last", 3], [3, 4, 5]),
        ("best.pt", [run.save_dir, "--best", 2], best),
        ("named.pt", [files[1], files[5], run.save_dir / "checkpoint_last.pt"], [1, 5]),
    ):
        sources, options = (arguments, []) if name == "named.pt" else (arguments[:1], arguments[1:])
        status, out, _ = w2v("average", *sources, tmp_path / name, *options)
        assert status == 0 and all(f"at update {update}," in out for update in updates)
        assert_is_mean(tmp_path / name, [files[update] for update in updates])
    assert (tmp_path / "last.pt").stat().st_size < files[5].stat().st_size / 2


def test_the_highest_scores_are_best_if_the_run_said_so(w2v, run, tmp_path):
    for update, path in numbered(run).items():
        state = torch.load(path, weights_only=True)
        state["extra_state"]["best_metric"]["maximize"] = True
        state["extra_state"]["val_loss"] = [None, 1, 9, None, 8, 2][update]
        torch.save(state, tmp_path / path.name)
    assert w2v("average", tmp_path, tmp_path / "mean.pt", "--best", 2)[0] == 0
    assert_is_mean(tmp_path / "mean.pt", [numbered(run)[2], numbered(run)[4]])


def test_an_onnx_export_among_a_runs_checkpoints_is_passed_over(w2v, run, tmp_path):
    folder = shutil.copytree(run.save_dir, tmp_path / "run")
    shutil.copytree(RELEASES / "0.2/onnx", folder, dirs_exist_ok=True)
    assert w2v("average", folder, tmp_path / "mean.pt", "--last", 2)[0] == 0
    assert_is_mean(tmp_path / "mean.pt", [numbered(run)[4], numbered(run)[5]])


def test_what_cannot_be_averaged_is_refused(w2v, run, tmp_path):
    last, out = run.save_dir / "checkpoint_last.pt", tmp_path / "mean.pt"
    load_model(last, symbols="xyz").save(tmp_path / "other.pt")
    shutil.copy(last, tmp_path / "mine.pt")
    for arguments, cause in (
        ([run.save_dir, out], "--best N or --last N"),
        ([run.save_dir, out, "--last", 6], "there are 5 different ones"),
        ([run.save_dir, out, "--best", 6], "keep_best_checkpoints=6"),
        ([run.save_dir, out, "--best", 0], "2 checkpoints or more"),
        ([last, tmp_path / "other.pt", out], "different alphabets"),
        ([run.save_dir, tmp_path / "mine.pt", "--last", 2], "add --overwrite"),
        ([tmp_path / "lost", out, "--last", 2], "no such file"),
    ):
        status, _, error = w2v("average", *arguments)
        assert status == 1 and cause in error and not out.exists()


def test_overwrite_replaces_a_file_but_never_a_source(w2v, run, tmp_path):
    folder = shutil.copytree(run.save_dir, tmp_path / "run")
    (tmp_path / "link.pt").symlink_to(oldest := folder / numbered(run)[1].name)
    for out in (oldest, tmp_path / "link.pt", folder / "checkpoint_last.pt"):
        before = out.read_bytes()
        status, _, error = w2v("average", folder, out, "--last", 2, "--overwrite")
        assert status == 1 and "is read by this command" in error and out.read_bytes() == before
    (mean := tmp_path / "mean.pt").write_text("old")
    assert w2v("average", folder, mean, "--last", 2, "--overwrite")[0] == 0
    assert_is_mean(mean, [numbered(run)[4], numbered(run)[5]])


def test_a_save_that_is_under_way_in_the_same_folder_survives(w2v, run, tmp_path, monkeypatch):
    state, save = run.state(), torch.save

    def save_then_average(*arguments):
        monkeypatch.setattr(torch, "save", save)
        save(*arguments)
        assert w2v("average", run.save_dir, tmp_path / "mean.pt", "--last", 2)[0] == 0

    monkeypatch.setattr(torch, "save", save_then_average)
    write_state(state, tmp_path / "checkpoint_last.pt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint_last.pt", "mean.pt"]


@pytest.mark.slow
def test_an_average_validates_and_starts_a_run_but_resumes_none(w2v, run, corpus, tmp_path):
    w2v("average", run.save_dir, mean := tmp_path / "mean.pt", "--last", 2)
    command = [BIN / "fairseq-validate", corpus, "--user-dir", "w2v_plugin", "--path", mean]
    command += ["--task", "static_audio_finetuning", "--max-tokens", 64000, "--cpu"]
    assert "wer" in execute(command, tmp_path).output
    assert train(corpus, mean, tmp_path / "a").logged("valid")
    refused = train(corpus, mean, tmp_path / "b", f"checkpoint.restore_file={mean}", check=False)
    assert refused.status and "holds weights alone" in refused.output


def card_of(w2v, model, folder):
    assert w2v("export", model, folder, "--to", "transformers")[0] == 0
    return ModelCard.load(folder / "README.md")


def test_the_card_has_the_base_its_licence_the_data_and_the_scores(w2v, run, corpus, tmp_path):
    card, scores = card_of(w2v, numbered(run)[3], tmp_path), run.logged("valid")[2]
    rows = (corpus / "train.tsv").read_text().splitlines()[1:]
    minutes = sum(int(row.split()[1]) for row in rows) / 16000 / 60
    assert card.data.license == "cc-by-nc-4.0" and card.data.base_model is None
    assert f"| 24 clips, {minutes:.1f} minutes |" in card.text and "| Updates | 3 |" in card.text
    assert f"valid: WER {scores['wer']:.2f}%, CER {scores['cer']:.2f}%" in card.text
    assert (
        "| a local file or folder |" in card.text and str(run.save_dir.parent) not in card.content
    )


def test_an_averages_card_claims_no_score(w2v, run, tmp_path):
    w2v("average", run.save_dir, tmp_path / "mean.pt", "--last", 2)
    text = card_of(w2v, tmp_path / "mean.pt", tmp_path / "out").text
    assert "mean of 2 checkpoints" in text and "24 clips" in text and "WER" not in text


def test_a_hub_models_licence_is_read_at_the_commit_that_was_trained(w2v, run, hub, tmp_path):  # noqa: F811
    state = run.state()
    state["extra_state"]["origin"].update(source=NAME, revision=COMMIT)
    torch.save(state, tmp_path / "model.pt")
    (hub.folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    hub.model_info.return_value.siblings[0].rfilename = "README.md"
    data = card_of(w2v, tmp_path / "model.pt", tmp_path / "out").data
    assert (data.base_model, data.license) == (NAME, "apache-2.0")
    assert hub.model_info.call_args.kwargs["revision"] == COMMIT


def test_release_0_1s_checkpoint_gets_a_card_that_says_what_is_unknown(w2v, tmp_path, caplog):
    card = card_of(w2v, ROOT / "tests/releases/0.1/checkpoint_last.pt", tmp_path)
    assert "| Its licence | not recorded |" in card.text and "licence was not found" in caplog.text
