import pytest
import safetensors.numpy

import oracle
from jaxq._src.cli.main import main


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else out

    return run


@pytest.fixture
def tensors(rng):
    shapes = {"embed_tokens": (40, 64), "up": (40, 64), "down": (40, 64), "conv": (2, 3, 4)}
    shapes["norm"] = (64,)
    return {f"model.{n}.weight": oracle.normal(rng, s, oracle.BF16) for n, s in shapes.items()}


@pytest.fixture
def source(tensors, tmp_path):
    folder = tmp_path / "float"
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    return folder
