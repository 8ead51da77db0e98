"""Hub names, against a mock of the hub's client."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tests.checkpoints.builders import CLIP, assert_close, edit_json, our_output, write_transformers
from w2v_plugin.checkpoints import load_checkpoint
from w2v_plugin.errors import InputError

NAME = "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "served"
    model = write_transformers(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "tf_model.h5").touch()
    files = [SimpleNamespace(rfilename=path.name) for path in folder.iterdir()]
    client = MagicMock(folder=folder, logits=model(CLIP).logits)
    client.model_info.return_value.siblings = files
    client.hf_hub_download.side_effect = lambda repository, name: str(folder / name)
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
