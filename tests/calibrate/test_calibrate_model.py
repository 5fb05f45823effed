"""Calibration follows a model through JAX's transformations, and brings each matrix its inputs."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
import meshes
import oracle
from calibration_checks import assert_close, assert_saw
from jaxq._src.calibrate import fitting, segments

WIDTH = 32
TOKENS = 128
DEPTH = 3


class Model(nnx.Module):
    def __init__(self, forward, **layers):
        self.forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *inputs):
        return self.forward(self, *inputs)


def linear(rng, *stack, **options):
    layer = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0), **options)
    layer.kernel = nnx.Param(jnp.asarray(oracle.normal(rng, (*stack, WIDTH, WIDTH)) / WIDTH**0.5))
    layer.bias = nnx.Param(jnp.asarray(oracle.normal(rng, (*stack, WIDTH)) / 10))
    return layer


def batches(rng, count=2):
    return list(oracle.normal(rng, (count, TOKENS, WIDTH)))


def calibrate(model, samples, **options):
    return jaxq.nnx.quantize_model(model, "int4", group_size=32, calibration=samples, **options)


def kernel(layer):
    value = layer.kernel.get_value()
    return oracle.float64(value.dequantize() if hasattr(value, "dequantize") else value)


def apply(layer, x, index=()):
    return oracle.float64(x) @ kernel(layer)[index] + oracle.float64(layer.bias[...])[index]


def block(x, layer):
    return x + jnp.tanh(layer(x))


def scanned(m, x, step=block, reverse=False):
    return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, reverse=reverse)(x, m.stack)


def sliced(m, x):
    for index in range(DEPTH):
        x = block(x, jax.tree.map(lambda leaf, index=index: leaf[index], m.stack))
    return x


STACKS = {
    "scan": scanned,
    "reverse": lambda m, x: scanned(m, x, reverse=True),
    "jit-scan-remat": nnx.jit(lambda m, x: scanned(m, x, nnx.remat(block))),
    "slices": sliced,
}


@pytest.mark.parametrize("style", STACKS)
def test_each_layer_of_a_stack_sees_the_quantized_layers_before_it(rng, hessians, style):
    samples = batches(rng)
    small = calibrate(Model(STACKS[style], stack=linear(rng, DEPTH)), samples)
    x = np.concatenate(samples)
    for index in range(DEPTH)[:: -1 if style == "reverse" else 1]:
        assert_saw(hessians[f"stack[{index}]"], x)
        x = x + np.tanh(apply(small.stack, x, index))


def test_vmap_over_layers_and_over_tokens(rng, hessians):
    def forward(m, x):
        each = nnx.vmap(lambda layer, x: jax.vmap(layer)(x), in_axes=(0, None))(m.ensemble, x)
        return jax.vmap(m.last, in_axes=1)(each)

    samples = batches(rng)
    small = calibrate(Model(forward, ensemble=linear(rng, 2), last=linear(rng)), samples)
    x = np.concatenate(samples)
    assert_saw(hessians["ensemble[1]"], x)
    assert_saw(hessians["last"], *(apply(small.ensemble, x, index) for index in range(2)))


def test_general_contractions(rng, hessians):
    rngs = nnx.Rngs(0)
    model = Model(
        lambda m, x: m.last(m.heads(m.general(x))),
        general=nnx.LinearGeneral((4, 8), WIDTH, axis=(1, 3), batch_axis={0: 2}, rngs=rngs),
        heads=nnx.Einsum("h...d,ehd->...he", (WIDTH, 2, WIDTH), rngs=rngs),
        last=linear(rng),
    )
    x = oracle.normal(rng, (2, 4, TOKENS, 8))
    small = calibrate(model, [x])
    hidden = np.einsum("hatb,habd->htd", x, kernel(small.general))
    for head in range(2):
        assert_saw(hessians[f"general[{head}]"], x[head].swapaxes(0, 1).reshape(TOKENS, WIDTH))
        assert_saw(hessians[f"heads[{head}]"], hidden[head])
    assert_saw(hessians["last"], *np.einsum("htd,ehd->hte", hidden, kernel(small.heads)))


def test_attention_shares_a_hessian(rng, monkeypatch):
    sums, measure = [], fitting.measure_hessian
    monkeypatch.setattr(fitting, "measure_hessian", lambda *a: sums.append(1) or measure(*a))
    model = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=nnx.Rngs(0))
    assert isinstance(calibrate(model, batches(rng)).value.kernel, jaxq.nnx.Packed)
    assert len(sums) == 2


def test_a_layer_that_is_called_repeatedly_sees_all_its_inputs(rng, hessians):
    def forward(m, x):
        x = jax.lax.fori_loop(0, 2, lambda _, x: block(x, m.cell), x)
        return m.twin(x)

    model = Model(forward, cell=linear(rng), twin=linear(rng))
    model.twin.kernel = model.cell.kernel
    samples = batches(rng)
    small = calibrate(model, samples)
    inputs = [np.concatenate(samples)]
    for _ in range(2):
        inputs.append(inputs[-1] + np.tanh(apply(model.cell, inputs[-1])))
    assert_saw(hessians["cell"], *inputs)
    assert small.twin.kernel is small.cell.kernel


def test_branches_and_routes_see_only_their_own_batches(rng, hessians):
    def forward(m, x, flag, expert):
        routed = jax.tree.map(lambda leaf: leaf[expert], m.experts)
        return m.last(jax.lax.cond(flag, m.yes, routed, x))

    model = Model(forward, yes=linear(rng), experts=linear(rng, 3), last=linear(rng))
    x = batches(rng, 3)
    with pytest.warns(UserWarning, match=r"saw no data .*: experts\[1\]\."):
        small = calibrate(
            model, zip(x, np.array([1, 0, 0], bool), np.array([1, 2, 0]), strict=True)
        )
    for name, rows in zip(["yes", "experts[2]", "experts[0]"], x, strict=True):
        assert_saw(hessians[name], rows)
    outputs = apply(small.yes, x[0]), apply(small.experts, x[1], 2), apply(small.experts, x[2], 0)
    assert_saw(hessians["last"], *outputs)
    plain = jaxq.quantize(model.experts.kernel[1], "int4", group_size=32)
    np.testing.assert_array_equal(kernel(small.experts)[1], jaxq.dequantize(plain))


def test_layers_without_data_are_rounded(rng, hessians):
    def forward(m, x):
        _, x = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, m.looped(c[1])), (0, x))
        return m.last(x), m.silent(np.zeros((TOKENS, WIDTH), np.float32))

    idle = {name: linear(rng) for name in ("looped", "silent", "unused")}
    model, samples = Model(forward, last=linear(rng), **idle), batches(rng)
    with pytest.warns(UserWarning, match="saw no data .*: looped, silent, unused") as caught:
        small = calibrate(model, samples)
    assert caught[0].filename == __file__
    assert_saw(hessians["last"], apply(model.looped, np.concatenate(samples)))
    for name, layer in idle.items():
        plain = jaxq.quantize(layer.kernel[...], "int4", group_size=32)
        np.testing.assert_array_equal(kernel(getattr(small, name)), jaxq.dequantize(plain))


def test_batches_may_be_generated_tuples_of_any_shape(rng, hessians):
    def forward(m, inputs, twice):
        return m.last(m.first(inputs["x"] * 2 if twice else inputs["x"]))

    x = batches(rng, 3)

    def generate():
        buffer = np.empty_like(x[0])
        for rows, shape in zip(x, [(TOKENS, WIDTH)] * 2 + [(2, -1, WIDTH)], strict=True):
            buffer[:] = rows
            yield {"x": buffer.reshape(shape)}, rows is x[1]
        yield {"x": buffer[:0]}, False

    model = Model(forward, first=linear(rng), last=linear(rng))
    before = repr(nnx.graphdef(model)), kernel(model.first)
    small = calibrate(model, generate())
    assert_saw(hessians["last"], apply(small.first, np.concatenate([x[0], 2 * x[1], x[2]])))
    assert repr(nnx.graphdef(model)) == before[0]
    np.testing.assert_array_equal(kernel(model.first), before[1])


def test_layers_see_rounded_embeddings_and_activations(rng, hessians):
    embed = nnx.Embed(TOKENS, WIDTH, rngs=nnx.Rngs(0))
    model = Model(lambda m, ids: m.embed.attend(m.a(m.embed(ids))), embed=embed, a=linear(rng))
    ids = rng.permutation(TOKENS).astype(np.int32)
    small = calibrate(model, [ids], activations="int4")
    x = np.asarray(small.embed.embedding.dequantize())[ids]
    assert_saw(hessians["a"], oracle.quantize_activations(x, "int4", 32))


def test_a_bfloat16_model(rng):
    model = Model(lambda m, x: m.b(block(x, m.a)), a=linear(rng), b=linear(rng))
    model = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model)
    samples = [x.astype(jnp.bfloat16) for x in batches(rng)]
    small = calibrate(model, samples)
    assert small.b.kernel.dtype == jnp.bfloat16
    assert_close(kernel(small.b), kernel(model.b), 0.15)


@pytest.mark.parametrize("path", ["input", "residual"])
def test_a_layer_makes_up_for_the_error_of_those_before_it(rng, path):
    """The first layer is rounded badly and the second well, so the error is the first's."""
    forward = {"input": lambda m, x: m.b(m.a(x)), "residual": lambda m, x: m.a(x) + m.b(x)}[path]
    model = Model(forward, a=linear(rng), b=linear(rng))
    model.a.kernel[...] = np.linalg.qr(kernel(model.a))[0].astype(np.float32)
    for layer in (model.a, model.b):
        layer.bias[...] = jnp.zeros(WIDTH)
    small = calibrate(model, batches(rng, 16), rules={"b": "int8"})

    def product(a, b):
        return kernel(a) @ kernel(b) if path == "input" else kernel(a) + kernel(b)

    exact = product(model.a, model.b)
    uncorrected = np.linalg.norm(product(small.a, model.b) - exact)
    assert np.linalg.norm(product(small.a, small.b) - exact) < 0.3 * uncorrected


def test_an_error_that_a_layer_cannot_predict_is_left_alone(rng):
    model = Model(lambda m, x, other: m.a(other) + m.b(x), a=linear(rng), b=linear(rng))
    others = [10 * x for x in batches(rng)]
    small = calibrate(model, zip(batches(rng), others, strict=True), rules={"b": "int8"})
    # Plain least squares would fit this much noise.
    noise = 10 * np.linalg.norm(kernel(small.a) - kernel(model.a)) * (WIDTH / 2 / TOKENS) ** 0.5
    assert np.linalg.norm(kernel(small.b) - kernel(model.b)) < 0.35 * noise


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("tokens", [2, 12, 48])
def test_few_tokens_do_not_harm_a_deep_model(rng, tokens, copies):
    """A batch that is given twice makes the halves of the samples agree on every correction."""
    model, x = Model(lambda m, x: m.b(m.a(x)), a=linear(rng), b=linear(rng)), batches(rng, 1)[0]
    for layer in (model.a, model.b):
        layer.bias[...] = jnp.zeros(WIDTH)
    x[tokens:] = 0
    fitted, plain = (
        np.linalg.norm(kernel(m.a) @ kernel(m.b) - kernel(model.a) @ kernel(model.b))
        for m in (calibrate(model, [x] * copies), calibrate(model, None))
    )
    assert fitted < 1.1 * plain


def test_a_model_with_packed_layers(rng, hessians):
    model = Model(lambda m, x: m.b(m.a(x)), a=linear(rng), b=linear(rng))
    samples = batches(rng)
    small = calibrate(calibrate(model, None, rules={"b": None}), samples)
    assert_saw(hessians["b"], apply(small.a, np.concatenate(samples)))


def test_depth_costs_neither_compilations_nor_live_activations(rng, monkeypatch):
    functions, live = set(), []
    compile_segment, solve = segments.Compiler.compile, fitting.Fitter._solve

    def record_function(*args):
        functions.add(function := compile_segment(*args))
        return function

    def record_live(*args):
        live.append(sum(array.shape == (TOKENS, WIDTH) for array in jax.live_arrays()))
        solve(*args)

    monkeypatch.setattr(segments.Compiler, "compile", record_function)
    monkeypatch.setattr(fitting.Fitter, "_solve", record_live)
    gc.collect()
    calibrate(Model(scanned, stack=linear(rng, 12)), batches(rng))
    assert len(functions) <= 4
    assert max(live) <= live[2]


def test_code_that_differs_only_in_a_constant_is_not_shared(rng, hessians):
    factors = [np.full((1, WIDTH), factor, np.float32) for factor in (2, 3)]

    def forward(m, x):
        for layer, factor in zip((m.a, m.b), factors, strict=True):
            layer(jax.jit(lambda x, factor=factor: x * factor)(x))
        return m.c(x * 4), m.d(x * 5)

    samples = batches(rng)
    calibrate(Model(forward, **{name: linear(rng) for name in "abcd"}), samples)
    for factor, name in enumerate("abcd", 2):
        assert_saw(hessians[name], factor * np.concatenate(samples))


def test_progress_is_shown_on_stderr(rng, capsys):
    calibrate(Model(scanned, stack=linear(rng, DEPTH)), batches(rng))
    out, err = capsys.readouterr()
    assert not out
    assert f"{DEPTH}/{DEPTH}" in err


def test_bad_input_is_refused(rng):
    model, samples = Model(lambda m, x: m.a(x), a=linear(rng)), batches(rng)
    with pytest.raises(ValueError, match="holds no batches"):
        calibrate(model, iter([]))
    for not_batches in (3, "text", {"x": samples[0]}):
        with pytest.raises(TypeError, match="must be an iterable of batches"):
            calibrate(model, not_batches)
    with pytest.raises(TypeError, match=r"for a batch of float32\[128,5\]"):
        calibrate(model, [samples[0][:, :5]])
    with pytest.raises(ValueError, match=r"NaN or Inf.* at layer 'a'"):
        calibrate(model, [samples[0], samples[1] * np.nan])
    with pytest.raises(TypeError, match="concrete weights"):
        calibrate(nnx.eval_shape(lambda: model), samples)
    with pytest.raises(TypeError, match="Dict has no __call__"):
        calibrate(nnx.Dict(a=model.a), samples)
    model.a.kernel[...] *= np.nan
    with pytest.raises(ValueError, match="kernel of layer 'a' holds NaN"):
        calibrate(model, samples)


def test_a_trainable_model_is_calibrated_as_its_float_weights_are(rng):
    model, samples = Model(lambda m, x: m.a(x), a=linear(rng)), batches(rng)
    trainable = jaxq.nnx.quantize_model(model, "int8", trainable=True)
    expected = kernel(calibrate(model, samples).a)
    np.testing.assert_array_equal(kernel(calibrate(trainable, samples).a), expected)


def test_a_sharded_model(rng, hessians):
    mesh = meshes.make_mesh(meshes.EXPLICIT)
    model = Model(lambda m, x: m.a(x) + m.b(x), a=linear(rng), b=linear(rng))
    for layer in (model.a, model.b):
        layer.kernel = nnx.Param(meshes.place(layer.kernel[...], mesh, None, "model"))
    samples = batches(rng)
    with jax.set_mesh(mesh):
        small = calibrate(model, [meshes.place(x, mesh, "data") for x in samples])
    assert_saw(hessians["b"], *samples)
    assert_close(kernel(small.b), kernel(model.b), 0.15)
    assert not small.b.kernel.matrix.codes.is_fully_replicated
