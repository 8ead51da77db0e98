"""Hub names, against a mock of the hub's client."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from tests.checkpoints.builders import CLIP, assert_close, edit_json, our_output, write_transformers
from tests.decode.ngrams import write_arpa
from tests.support import train
from w2v_plugin import Recognizer
from w2v_plugin.checkpoints.kept_lm import EXPORTED_FILES, KeptLm
from w2v_plugin.checkpoints.load import load_checkpoint, read_architecture
from w2v_plugin.errors import InputError

NAME, COMMIT = "someone/model", "0123abcd" * 5


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "served"
    model = write_transformers(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "tf_model.h5").touch()
    files = [SimpleNamespace(rfilename=path.name) for path in folder.iterdir()]
    client = MagicMock(folder=folder, logits=model(CLIP).logits)
    client.model_info.return_value.siblings = files
    client.model_info.return_value.sha = COMMIT
    client.hf_hub_download.side_effect = lambda repository, name, revision: str(folder / name)
    client.try_to_load_from_cache.return_value = None
    for name in ("model_info", "hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(huggingface_hub, name, getattr(client, name))
    monkeypatch.chdir(tmp_path)
    return client


def fetched(hub):
    return {call.args[1] for call in hub.hf_hub_download.call_args_list}


def test_only_one_kind_of_weights_is_fetched(hub):
    assert_close(our_output(NAME), hub.logits)
    assert {name for name in fetched(hub) if not name.endswith(".json")} == {"model.safetensors"}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="whisper")
    with pytest.raises(InputError, match="whisper"):
        load_checkpoint(NAME)
    assert fetched(hub) == {"config.json"}


def test_an_architecture_needs_only_the_configuration(hub):
    architecture = read_architecture(NAME)
    assert fetched(hub) == {"config.json"} and hub.hf_hub_download.call_count == 1
    assert architecture == load_checkpoint(NAME).architecture


def test_a_published_export_brings_its_language_model(hub):
    assert Recognizer.load(NAME).decoder is None
    record, arpa = (hub.folder / name for name in EXPORTED_FILES)
    KeptLm(None, 0, True, 3.0, 0.5, "valid").write(record)
    write_arpa(arpa, {"a": -1})
    hub.model_info.return_value.siblings += [SimpleNamespace(rfilename=x) for x in EXPORTED_FILES]
    assert Recognizer.load(NAME, lm=False).decoder is None and arpa.name not in fetched(hub)
    assert Recognizer.load(NAME).decoder.weight == 3.0


def test_a_revision_is_asked_for_and_its_commit_kept(hub):
    assert load_checkpoint(f"{NAME}@refs/pr/1.bin").revision == COMMIT
    assert hub.model_info.call_args.kwargs["revision"] == "refs/pr/1.bin"
    asked = {x.args[1]: x.kwargs["revision"] for x in hub.hf_hub_download.call_args_list}
    assert asked.pop("config.json") == "refs/pr/1.bin" and set(asked.values()) == {COMMIT}


@pytest.mark.slow
def test_a_run_records_the_revision_and_resumes_offline(corpus, tmp_path):
    name = "facebook/wav2vec2-base-960h"
    commit = huggingface_hub.model_info(name).sha
    options = "model.freeze_finetune_updates=9", "dataset.disable_validation=true"
    run = train(corpus, f"{name}@main", tmp_path, *options, "optimization.max_update=2")
    assert run.state()["extra_state"]["origin"]["revision"] == commit
    run = train(
        corpus, f"{name}@{commit}", tmp_path, *options, env={"HF_HUB_OFFLINE": 1}, fresh=True
    )
    assert "at update 2\n" in run.output and "not compared" not in run.output


def test_offline_the_cache_serves(hub):
    hub.model_info.side_effect = ConnectionError("no route")
    hub.try_to_load_from_cache.return_value = str(hub.folder / "config.json")
    assert_close(our_output(NAME), hub.logits)
    assert not fetched(hub)


@pytest.mark.parametrize("call", ["model_info", "hf_hub_download"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RepositoryNotFoundError("404", response=MagicMock()), "no such model"),
        (RevisionNotFoundError("404", response=MagicMock()), "no branch, tag or commit"),
        (GatedRepoError("403", response=MagicMock()), "gated"),
        (ConnectionError("no route"), r"failed \(no route\)"),
    ],
)
def test_errors_say_what_to_do(hub, call, error, message):
    getattr(hub, call).side_effect = error
    with pytest.raises(InputError, match=f"{NAME}: .*{message}"):
        load_checkpoint(NAME)


@pytest.mark.parametrize("path", ["runs/best.pt", "served/typo", "./a/b", "a/b/c", "model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(InputError, match="no such file or folder"):
        load_checkpoint(path)
    hub.model_info.assert_not_called()
