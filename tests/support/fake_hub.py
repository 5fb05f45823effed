"""A stand-in for the Hugging Face Hub, which serves local folders' files but not their listing."""

import shutil

import pytest


def serve(monkeypatch, repositories, cache):
    """`repositories` maps "owner/model" or "owner/model@revision" to a folder.

    Returns the list that each request's file and token is added to.
    """
    hub, requests = pytest.importorskip("huggingface_hub"), []

    def hf_hub_download(repository, file, *, revision, token):
        requests.append((file, token))
        name = repository if revision is None else f"{repository}@{revision}"
        if name not in repositories:
            raise RuntimeError("404")
        if not (source := repositories[name] / file).is_file():
            raise hub.errors.LocalEntryNotFoundError("no such file")
        (copy := cache / repositories[name].name / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copyfile(source, copy))

    monkeypatch.setattr(hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda url, token: None)
    monkeypatch.setattr(hub, "snapshot_download", None)
    return requests
