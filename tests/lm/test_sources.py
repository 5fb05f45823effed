"""Quantizing as a model loads, checkpoints that are quantized already, and saving."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq.lm
from fake_hub import serve
from foreign import bitnet_layer, gptq_layer, plain, prefixed, random_blocks, write_gguf
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.lm.model import memory
from language_models import IDS, MODELS, assert_logits, copy_model, float_model, tensors_of
from oracle import BF16, E4M3, float64, weights_of

# Each of a GPU's float32 matmuls with packed weights may be off by 1e-3.
PACKED_TOLERANCE = 1e-4 if jax.default_backend() == "cpu" else 5e-2


def formats(model):
    packed = {name: w for name, w in model.params.items() if isinstance(w, PackedKernel)}
    return {name.removeprefix("model.layers."): str(w.scheme) for name, w in packed.items()}


def dense(weight):
    if not isinstance(weight, PackedKernel):
        return np.asarray(weight)
    matrices = np.float32(weights_of(weight.matrix).dense)
    return matrices.T if weight.folding.is_table else matrices


def assert_same_params(model, other):
    assert (model.config, formats(model)) == (other.config, formats(other))
    jax.tree.map(np.testing.assert_array_equal, model.params, other.params)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = copy_model(tmp_path_factory.mktemp("model"), "granitemoe")
    rules = {"*.output_linear": "int8", "*_proj.weight": None}
    return jaxq.lm.load(folder, dtype="float32", group_size=32, rules=rules)


def test_a_float_model_is_quantized_by_the_rules(packed):
    assert formats(packed) == {
        "model.embed_tokens.weight": "int8",
        "0.mlp.experts.gate_up_proj": "int4/32",
        "0.mlp.experts.down_proj": "int8",
    }
    original, rounded = float_model("granitemoe"), {n: dense(w) for n, w in packed.params.items()}
    for name, w in original.params.items():
        assert np.linalg.norm(rounded[name] - w) <= 0.1 * np.linalg.norm(w)
    reply = packed.generate(IDS[0, :9], 4, ignore_eos=True)
    ids = np.array([[*IDS[0, :9], *reply]])
    expected = jax.jit(original.apply)(rounded, ids)
    assert_logits(packed.logits(ids), expected, PACKED_TOLERANCE)
    assert reply == np.argmax(expected[0, 8:-1], axis=-1).tolist()


def test_a_saved_model_opens_as_it_was(packed, tmp_path):
    float_model("llama").save(tmp_path)
    packed.save(tmp_path)
    again = jaxq.lm.load(tmp_path, dtype="float32")
    assert_same_params(again, packed)
    assert again.tokenizer.files == packed.tokenizer.files
    with pytest.raises(
        ValueError, match="rules cannot be used, because the checkpoint is quantized"
    ):
        jaxq.lm.load(tmp_path, rules={"*": "int8"})


@pytest.mark.parametrize("name", ["gpt_oss", "gpt_oss.gguf", "gemma3_text.gguf", "qwen3_moe"])
def test_a_saved_float_model_opens_as_it_was(tmp_path, name):
    float_model(name).save(tmp_path / "new")
    assert_same_params(jaxq.lm.load(tmp_path / "new", None, "float32"), float_model(name))


def test_saving_spoils_no_other_model(packed, tmp_path):
    before = {path: path.read_bytes() for path in copy_model(tmp_path).iterdir()}
    with pytest.raises(FileExistsError, match="belongs to another model"):
        packed.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(ValueError, match="saved as a folder"):
        packed.save(tmp_path / "model.gguf")


def test_bfloat16_with_an_int8_cache_stays_near_float32():
    model = jaxq.lm.load(MODELS / "mistral", None, jnp.bfloat16, "int8")
    assert model.params["lm_head.weight"].dtype == BF16
    expected = float64(float_model("mistral").logits(IDS))
    assert 0 < np.linalg.norm(model.logits(IDS) - expected) < 0.05 * np.linalg.norm(expected)


def test_act_order_gptq_stays_packed(tmp_path, rng):
    stored, name = tensors_of("mistral"), "model.layers.0.self_attn.o_proj"
    parts, w = gptq_layer(rng, 32, 32, 4, rng.permutation(32) // 32, magnitude=0.03)
    del stored[f"{name}.weight"]
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    copy_model(tmp_path, tensors=stored | prefixed(name, parts), quantization_config=settings)
    model, original = jaxq.lm.load(tmp_path, dtype="float32"), float_model("mistral")
    assert list(formats(model)) == ["0.self_attn.o_proj.weight"]
    expected = original.with_params(original.params | {f"{name}.weight": np.float32(w)}).logits(IDS)
    assert_logits(model.logits(IDS), expected, 20 * PACKED_TOLERANCE)  # Its zeros are rounded.


def test_bitnet_takes_int8_activations_on_request_and_keeps_them(tmp_path, rng):
    name = "model.layers.0.mlp.up_proj"
    parts = bitnet_layer(rng, 32, 24, 4.0)[0]
    tensors = tensors_of("bitnet") | prefixed(name, parts)
    copy_model(tmp_path / "a", "bitnet", tensors, quantization_config={"quant_method": "bitnet"})
    assert list(formats(jaxq.lm.load(tmp_path / "a")).values()) == ["ternary"]
    jaxq.lm.load(tmp_path / "a", activations="int8").save(tmp_path / "b")
    assert list(formats(jaxq.lm.load(tmp_path / "b")).values()) == ["ternary, int8 activations"]


def rewritten_gguf(path, tensors=None, keys=None):
    source = jaxq.io.open_source(MODELS / "llama.gguf")
    floats = {name: plain(np.ascontiguousarray(np.float32(w).T)) for name, w in source.items()}
    return write_gguf(path / "a.gguf", floats | (tensors or {}), source.metadata | (keys or {}))


def test_packed_queries_of_a_gguf_are_reordered_and_stay_packed(tmp_path, rng):
    tensor, w = random_blocks(rng, "Q4_0", (48, 32))
    model = jaxq.lm.load(rewritten_gguf(tmp_path, {"blk.0.attn_q.weight": tensor}))
    assert formats(model) == {"0.self_attn.q_proj.weight": "int4/32"}
    heads = w.reshape(4, 12, 32)
    expected = np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(48, 32).T
    actual = dense(model.params["model.layers.0.self_attn.q_proj.weight"])
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "phi3"}, "general.architecture is 'phi3'"),
        ({"llama.rope.scaling.type": "longrope"}, "llama.rope.scaling.type is 'longrope'"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count is 8"),
        ({"llama.expert_count": 8}, "llama.expert_count is 8"),
        ({"llama.attention.max_alibi_bias": 8.0}, "llama.attention.max_alibi_bias .* not know"),
    ],
)
def test_a_gguf_of_another_model_is_refused(tmp_path, keys, message):
    with pytest.raises(jaxq.io.BadFileError, match=rf"a\.gguf: {message}"):
        jaxq.lm.load(rewritten_gguf(tmp_path, keys=keys))


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    serve(monkeypatch, {"owner/model@old": copy_model(tmp_path / "model")}, tmp_path / "cache")
    model = jaxq.lm.load("owner/model", None, "float32", revision="old")
    assert_same_params(model, float_model("mistral"))
    assert model.tokenizer.chat_template is not None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int7"}, ValueError, "int7"),
        ({"dtype": "int8"}, ValueError, "dtype must be one of bfloat16, float16, float32"),
        ({"cache": "int4"}, ValueError, "a cache's format must be one of"),
        ({"mesh": 99}, ValueError, "a mesh of 99 devices"),
        ({"mesh": "model"}, TypeError, "mesh must be"),
        ({"format": None, "calibration": "text"}, ValueError, "because format is None"),
    ],
)
def test_a_bad_option_is_refused_before_any_download(options, error, message):
    with pytest.raises(error, match=message):
        jaxq.lm.load("absent", **options)


def test_too_little_memory(monkeypatch):
    model = float_model("mistral")
    monkeypatch.setattr(memory, "capacity_of", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"^out of memory: the weights need .* smaller model"):
        jaxq.lm.load(MODELS / "mistral")
    with pytest.raises(MemoryError, match="a cache of 1 x 256 tokens"):
        model.generate([1])
    with pytest.raises(MemoryError, match=r"ran out; c$"), memory.needing_memory(0, None, "w", "c"):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nand many more lines")


def test_scales_of_activations_and_caches_are_passed_over(tmp_path):
    name, one = "model.layers.0.self_attn.k_proj", np.ones(1, np.float32)
    tensors = tensors_of("mistral")
    parts = {"weight": tensors[f"{name}.weight"].astype(E4M3), "weight_scale": one}
    parts |= {"input_scale": one, "k_scale": one}
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    copy_model(tmp_path, tensors=tensors | prefixed(name, parts), quantization_config=settings)
    assert formats(jaxq.lm.load(tmp_path)) == {"0.self_attn.k_proj.weight": "fp8"}


@pytest.mark.parametrize(("group_size", "expected"), [(32, "int8"), (-1, None)])
def test_int8_activations_include_a_head_that_has_groups(tmp_path, group_size, expected):
    def of_head(model):
        return model.params["model.embed_tokens.weight"].scheme

    table = {"format": "int8", "group_size": group_size}
    jaxq.lm.load(MODELS / "gemma3_text", embeddings=table).save(tmp_path)
    assert of_head(jaxq.lm.load(tmp_path)).activations is None
    assert of_head(jaxq.lm.load(tmp_path, activations="int8")).activations == expected
    from_floats = jaxq.lm.load(MODELS / "gemma3_text", activations="int8")
    assert str(of_head(from_floats)) == "int8/32, int8 activations"
