"""Names on the Hub are fetched file by file, with no listing."""

import json
import sys

import numpy as np
import pytest

from fake_hub import serve
from foreign import gptq_layer, plain, prefixed, write_folder, write_gguf
from jaxq.io import BadFileError, download, read

TENSORS = {"a": np.float32([1]), "b": np.float32([2])}


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "main").mkdir()
    return folder


@pytest.fixture
def requests(monkeypatch, repository, tmp_path):
    served = {"owner/model": repository, "owner/model@old": tmp_path / "old"}
    return serve(monkeypatch, served, tmp_path / "cache")


def rename_weights(folder, stem):
    for file in folder.glob("model*"):
        if file.suffix == ".json":
            file.write_text(file.read_text().replace("model-", f"{stem}-"))
        file.rename(file.with_name(file.name.replace("model", stem)))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("stem", ["model", "consolidated", "diffusion_pytorch_model"])
def test_weights_are_found_by_name(repository, requests, stem, shards):
    rename_weights(write_folder(repository, TENSORS, None, shards), stem)
    assert read("owner/model") == TENSORS


def test_only_one_copy_of_the_weights_is_fetched(repository, requests):
    rename_weights(write_folder(repository, {"other": np.float32([0])}), "consolidated")
    write_folder(repository, TENSORS, None, 2)
    assert read("owner/model") == TENSORS
    assert not any(file.startswith(("consolidated", "tokenizer")) for file, _ in requests)


def test_download_brings_the_tokenizer(repository, requests):
    (write_folder(repository, TENSORS) / "spiece.model").write_text("pieces")
    folder = download("owner/model")
    assert {file.name for file in folder.iterdir()} == {file.name for file in repository.iterdir()}
    assert download(folder) == folder


def test_revision_and_token(repository, requests, tmp_path):
    write_folder(repository, TENSORS)
    write_folder(tmp_path / "old", {"c": np.float32([3])})
    assert list(read("owner/model", revision="old", token="key")) == ["c"]
    assert {token for _, token in requests} == {"key"}
    with pytest.raises(ValueError, match="revision is for names on the Hub"):
        read(repository, revision="old")


def test_a_part_of_a_pipeline_or_a_file_of_any_name(repository, requests):
    rename_weights(write_folder(repository / "unet", TENSORS), "diffusion_pytorch_model")
    (repository / "model_index.json").write_text('{"_class_name": "P", "unet": ["d", "U"]}')
    assert read("owner/model/unet") == TENSORS
    assert read("owner/model/unet/diffusion_pytorch_model.safetensors") == TENSORS
    with pytest.raises(FileNotFoundError, match=r"'owner/model/PART': unet$"):
        read("owner/model")


def test_auto_gptq_names_its_file_after_its_settings(repository, requests, rng):
    parts, _ = gptq_layer(rng, 64, 8, 4, np.arange(64) // 32)
    rename_weights(write_folder(repository, prefixed("up", parts)), "gptq_model-4bit-32g")
    (repository / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": false}')
    assert read("owner/model")["up.weight"].format == "int4"


def test_all_parts_of_a_gguf_and_nothing_else(repository, requests):
    (repository / "q4").mkdir()
    names = [f"q4/M-0000{number}-of-00002.GGUF" for number in (1, 2)]
    for name, (key, array) in zip(names, TENSORS.items(), strict=True):
        write_gguf(repository / name, {key: plain(array)}, {"split.count": 2})
    assert read(f"owner/model/{names[1]}") == TENSORS
    assert sorted(file for file, _ in requests) == names


def test_what_is_not_served_is_named(repository, requests, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no n\.gguf from owner/model \(no such file"):
        read("owner/model/n.gguf")
    with pytest.raises(FileNotFoundError, match="did not serve it: 404"):
        read("owner/other")
    next(write_folder(repository, TENSORS, None, 2).glob("*00002-of*")).unlink()
    with pytest.raises(FileNotFoundError, match="served no model-00002-of-00002"):
        read("owner/model")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="needs the package huggingface_hub"):
        read("owner/model")


def test_an_index_cannot_ask_for_files_elsewhere(repository, requests):
    index = {"weight_map": {"a": "../a.safetensors"}}
    (repository / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BadFileError, match="outside its folder"):
        read("owner/model")


def test_local_paths_are_not_looked_for(tmp_path, requests):
    for local in (tmp_path / "absent", "models/absent.gguf", "./owner/model", "absent"):
        with pytest.raises(FileNotFoundError, match="No such file"):
            read(local)
    assert not requests


def test_without_a_network_only_the_cache_is_asked(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "model.safetensors").touch()

    def refuse(url, token):
        raise ConnectionError("no route")

    def from_cache(repository, file, *, revision, token, local_files_only):
        assert local_files_only
        if repository != "owner/cached" or not (tmp_path / file).exists():
            raise hub.errors.LocalEntryNotFoundError("not cached")
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(hub, "hf_hub_download", from_cache)
    assert download("owner/cached") == tmp_path
    with pytest.raises(FileNotFoundError, match=r"cannot be reached \(no route\), nor has model"):
        download("owner/other")
