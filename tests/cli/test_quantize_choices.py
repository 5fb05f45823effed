"""Which tensors `jaxq quantize` packs, and along which axis."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxq
import oracle

EXPERTS, WIDTH = 2, 64


@pytest.fixture
def quantize(cli, rng, tmp_path):
    """Takes the shapes as they are in the file. Returns the tensors, the result and the output."""

    def run(shapes, *options, config=None, status=0):
        tensors = {name: oracle.normal(rng, shape, oracle.BF16) for name, shape in shapes.items()}
        (source := tmp_path / "float").mkdir(exist_ok=True)
        safetensors.numpy.save_file(tensors, source / "model.safetensors")
        (source / "config.json").write_text(json.dumps(config or {}))
        out = cli("quantize", source, tmp_path / "out", *options, status=status)
        return tensors, None if status else jaxq.load(tmp_path / "out"), out

    return run


def formats_of(result):
    return {name: w.format if isinstance(w, jaxq.QArray) else None for name, w in result.items()}


def assert_packed(qw, w):
    for index, matrix in enumerate(w):
        actual = jax.tree.map(lambda leaf, index=index: leaf[index], qw)
        jax.tree.map(oracle.assert_same_bits, actual, jaxq.quantize(matrix, "int4"))


def test_what_is_not_a_layer_stays_float_with_a_reason(quantize):
    floats = {
        "blk.0.ffn_gate_inp.weight": ((32, WIDTH), "router"),
        "layers.0.mlp.gate.weight": ((32, WIDTH), "router"),
        "layers.0.block_sparse_moe.router.layer.weight": ((32, WIDTH), "router"),
        "block.0.SelfAttention.relative_attention_bias.weight": ((32, 16), "bias"),
        "enc.blk.0.attn_rel_b.weight": ((32, 16), "bias"),
        "layers.0.mlp.experts.down_proj_bias": ((32, WIDTH), "bias"),
        "layers.0.q_norm.weight": ((16, WIDTH), "norm"),
        "layers.0.conv1.weight": ((16, 16, 16), "convolution"),
        "layers.0.A_log": ((32, WIDTH), "not named like"),
        "classifier.weight": ((2, WIDTH), "too narrow"),
        "frequencies": ((2**19,), "not a matrix"),
        "pooler.weight": ((40, WIDTH), "--rule"),
    }
    layers = ["layers.1.mlp.gate", "layers.1.mlp.up", "layers.0.mlp.experts.0.gate_proj", "lm_head"]
    packed = {f"{layer}.weight": "int4" for layer in layers} | {"shared.weight": "int8"}
    shapes = {name: shape for name, (shape, _) in floats.items()}
    shapes |= dict.fromkeys(packed, (40, WIDTH))
    _, result, out = quantize(shapes, "--rule", "pooler.*=float")
    assert formats_of(result) == dict.fromkeys(floats) | packed
    for name, (_, reason) in floats.items():
        assert re.search(rf"^{re.escape(name)} .*B .*{reason}", out, re.MULTILINE)


def test_the_only_matrix_as_wide_as_the_vocabulary_is_the_embedding(quantize):
    _, result, _ = quantize({"transformer.w.weight": (40, WIDTH)}, config={"vocab_size": 40})
    assert formats_of(result) == {"transformer.w.weight": "int8"}


def test_a_float_tensor_of_every_layer_is_listed_once(quantize):
    shapes = {f"layers.{index}.router.weight": (16, WIDTH) for index in range(12)}
    _, _, out = quantize(shapes | {"up.weight": (40, WIDTH)})
    assert re.findall(r"layers.*B", out) == ["layers.*.router.weight (12 tensors)  24.6 kB"]


@pytest.mark.parametrize("options", [[], ["--rule", "*_*=int4"]], ids=["default", "rule"])
@pytest.mark.parametrize("is_out_in", [False, True])
@pytest.mark.parametrize(
    ("matrices", "config"),
    [
        ({"experts.gate_up_proj": (WIDTH, 64), "experts.down_proj": (32, WIDTH)}, {}),
        ({"moe.input_linear.weight": (WIDTH, 128), "moe.output_linear.weight": (64, WIDTH)}, {}),
        ({"experts.gate_up_proj": (WIDTH, 128)}, {"text_config": {"hidden_size": WIDTH}}),
        (
            {"switch_mlp.up_proj.weight": (WIDTH, 32), "switch_mlp.down_proj.weight": (32, WIDTH)},
            {"hidden_size": WIDTH},
        ),
    ],
    ids=["square gate_up", "square down", "gate_up alone", "not fused"],
)
def test_experts_are_packed_along_their_inputs(quantize, matrices, config, is_out_in, options):
    step = -1 if is_out_in else 1
    shapes = {f"layers.0.{name}": (EXPERTS, *shape[::step]) for name, shape in matrices.items()}
    tensors, result, _ = quantize(shapes, *options, config=config)
    for name, w in tensors.items():
        assert_packed(result[name], w.mT if is_out_in else w)


def test_experts_whose_shapes_do_not_tell_are_never_guessed(quantize):
    shapes = dict.fromkeys(["experts.up_proj", "experts.down_proj"], (EXPERTS, WIDTH, WIDTH))
    shapes["head.weight"] = (40, WIDTH)
    tensors, result, out = quantize(shapes, config={"hidden_size": WIDTH})
    np.testing.assert_array_equal(result["experts.up_proj"], tensors["experts.up_proj"])
    assert re.search("experts.up_proj .*give --stack-axes", out)
    assert "give --stack-axes" in quantize(shapes, "--rule", "experts.*=int4", status=1)[2]
    tensors, result, _ = quantize(shapes, "--stack-axes", "out-in")
    assert_packed(result["experts.up_proj"], tensors["experts.up_proj"].mT)


def test_bits_and_rotation_for_a_checkpoint_that_cannot_be_run(cli, source, tensors, tmp_path):
    assert "cannot be met" in cli("quantize", source, tmp_path / "out", "--bits=2", status=1)
    printed = cli(
        "quantize", source, tmp_path / "out", "--bits=6", "--rotate", "--embeddings=float"
    )
    written = jaxq.io.read(tmp_path / "out")
    layers = {name: written[name] for name in ("model.up.weight", "model.down.weight")}
    assert sum(qw.bits_per_weight for qw in layers.values()) <= 2 * 6
    for name, qw in layers.items():
        assert f"--rule {name}={qw.format}/{qw.group_size}" in printed
        assert qw.transform.hadamard_block == 64
        w = np.float64(tensors[name]).T
        assert np.linalg.norm(jaxq.dequantize(qw) - w) < 0.25 * np.linalg.norm(w)
