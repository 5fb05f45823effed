"""`pack` brings each matrix of any function its own inputs, as `quantize_model` does."""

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
from jaxq._src.calibrate import fitting

WIDTH, TOKENS, EXPERTS = 32, 128, 3
EVERYTHING = {"*": "int4"}  # These matrices are tiny, so that the tests share their compilations.


def matrices(rng, *stack):
    return oracle.normal(rng, (*stack, WIDTH, WIDTH)) / np.float32(WIDTH**0.5)


def batches(rng, count=2):
    return list(oracle.normal(rng, (count, TOKENS, WIDTH)))


def calibrate(fn, params, samples, rules=EVERYTHING, **options):
    return jaxq.pack(fn, params, group_size=32, rules=rules, calibration=samples, **options)


def values(leaf):
    return oracle.float64(leaf.dequantize())


def test_it_gives_what_quantize_model_gives(rng):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
            self.last = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

        def __call__(self, ids):
            x = self.embed(ids)
            return self.embed.attend(x + self.last(self.attention(x)))

    model = Model(nnx.Rngs(0))
    samples = list(rng.integers(TOKENS, size=(2, TOKENS), dtype=np.int32))
    graph, state = nnx.split(model)
    rules = {"embed*": "int8", "*": "int4"}
    ours = calibrate(lambda state, ids: nnx.merge(graph, state)(ids), state, samples, rules)
    theirs = jaxq.nnx.quantize_model(model, "int4", group_size=32, calibration=samples)
    for one, other in zip(*map(jax.tree.leaves, (ours, nnx.state(theirs))), strict=True):
        np.testing.assert_array_equal(one, other)


def ragged(x, experts, choices):
    order = jnp.argsort(choices)
    sizes = jnp.bincount(choices, length=len(experts))
    return jax.lax.ragged_dot(x[order], experts, sizes)[jnp.argsort(order)]


def masked(x, experts, choices):
    return sum((x * (choices == e)[:, None]) @ experts[e] for e in range(len(experts)))


def dispatched(x, experts, choices):
    rows = jnp.einsum("te,td->etd", jax.nn.one_hot(choices, len(experts)), x)
    return jnp.einsum("etd,edf->etf", rows, experts).sum(axis=0)


def gathered(x, experts, choices):
    return jnp.einsum("td,tdf->tf", x, jnp.take(experts, choices, axis=0))


@pytest.mark.parametrize("mixture", [ragged, masked, dispatched, gathered])
def test_each_expert_of_a_scanned_stack_sees_its_own_tokens(rng, hessians, mixture):
    """The float model chooses, though the rounded one would send some tokens elsewhere."""

    def fn(params, x):
        def layer(x, w):
            return x + mixture(x, w["experts"], (x @ w["router"]).argmax(axis=1)), None

        return jax.lax.scan(layer, x, params)[0]

    params = {"experts": matrices(rng, 2, EXPERTS), "router": matrices(rng, 2)[..., :EXPERTS]}
    samples = batches(rng)
    with jax.default_matmul_precision("highest"):
        small = calibrate(fn, params, samples, {"experts": "int4"})
    exact = x = oracle.float64(np.concatenate(samples))
    for depth, router in enumerate(params["router"]):
        choices = (exact @ router).argmax(axis=1)
        assert (choices != (x @ router).argmax(axis=1)).any() == (depth > 0)
        for expert in range(EXPERTS):
            assert_saw(hessians[f"experts[{depth}, {expert}]"], x[choices == expert])
        exact = exact + np.einsum("td,tdf->tf", exact, params["experts"][depth, choices])
        x = x + np.einsum("td,tdf->tf", x, values(small["experts"])[depth, choices])


def test_rows_after_the_last_group_and_idle_experts(rng, hessians):
    def fn(params, x):
        return jax.lax.ragged_dot(x, params["experts"], jnp.array([50, 0, 60])) @ params["last"]

    params, (x,) = {"experts": matrices(rng, EXPERTS), "last": matrices(rng)}, batches(rng, 1)
    with pytest.warns(UserWarning, match=r"saw no data .*: experts\[1\]\.") as caught:
        experts = values(calibrate(fn, params, [x])["experts"])
    assert caught[0].filename == __file__
    assert_saw(hessians["last"], x[:50] @ experts[0], x[50:110] @ experts[2])


def test_slices_of_a_fused_matrix_are_one_use(rng, hessians):
    def fn(params, x):
        gate, up = (x @ half for half in jnp.split(params["fused"], 2, axis=1))
        return jnp.hstack([jnp.tanh(gate), up]) @ params["last"]

    samples = batches(rng)
    small = calibrate(fn, {"fused": matrices(rng), "last": matrices(rng)}, samples)
    assert_saw(hessians["fused"], *samples)
    gate, up = np.hsplit(np.concatenate(samples) @ values(small["fused"]), 2)
    assert_saw(hessians["last"], np.hstack([np.tanh(gate), up]))


def test_weights_on_the_left_make_up_for_the_residual_s_error(rng):
    def fn(params, x):
        return jax.vmap(lambda x, y: y + params["b"] @ x)(x, x @ params["a"].T)

    params = {"a": matrices(rng), "b": matrices(rng)}
    small = calibrate(fn, params, batches(rng, 16), {"b": "int8", "a": "int4"})
    error = values(small["a"]) - params["a"]
    assert np.linalg.norm(error + values(small["b"]) - params["b"]) < 0.3 * np.linalg.norm(error)


def test_tied_packed_trainable_and_other_leaves(rng, hessians):
    def fn(params, x):
        x = (x @ params["done"]) @ params["a"] * params["factor"]
        return (x @ params["twin"]) @ params["trained"] + params["trained"].sum()

    tied, samples = matrices(rng), batches(rng)
    trained = jaxq.pack(
        lambda w, x: x @ w,
        matrices(rng),
        samples[0],
        rules=EVERYTHING,
        group_size=32,
        trainable=True,
    )
    done = jaxq.quantize(matrices(rng), "int4", group_size=32)
    params = {"done": done, "a": tied, "twin": tied, "trained": trained, "factor": 2.0}
    small = calibrate(fn, params, samples)
    assert small["a"] is small["twin"]
    assert small["done"] is done
    x = np.concatenate(samples) @ oracle.float64(jaxq.dequantize(done))
    assert_saw(hessians["a"], x, 2 * x @ tied)
    assert_saw(hessians["trained"], 2 * x @ tied @ tied)


def test_sharded_leaves_stay_sharded(rng, hessians):
    def fn(params, x):
        return x + jnp.tanh(x @ params["a"]) @ params["b"]

    mesh, samples = meshes.make_mesh(meshes.AUTO), batches(rng)
    a, b = matrices(rng, 2)
    params = {"a": meshes.place(a, mesh), "b": meshes.place(b, mesh, None, "model")}
    small = calibrate(fn, params, [meshes.place(x, mesh, "data") for x in samples])
    assert_saw(hessians["b"], np.tanh(np.concatenate(samples) @ values(small["a"])))
    assert_close(values(small["b"]), b, 0.2)
    meshes.assert_sharded(small["b"].matrix, mesh, None, "model")


def test_bad_input_is_refused(rng):
    def fn(params, x):
        return x @ params["w"]

    params, samples = {"w": matrices(rng)}, batches(rng)
    with pytest.raises(ValueError, match="holds no batches"):
        calibrate(fn, params, [])
    with pytest.raises(ValueError, match="cannot go with trainable=True"):
        calibrate(fn, params, samples, trainable=True)
    with pytest.raises(TypeError, match="concrete weights"):
        calibrate(fn, jax.eval_shape(lambda: params), samples)
    with pytest.raises(ValueError, match="leaf 'w' holds NaN"):
        calibrate(fn, {"w": params["w"] * np.nan}, samples)


def mlp(params, x):
    hidden = jnp.tanh(x @ params["gate"]) * (x @ params["up"])
    return (x + hidden @ params["down"]) @ params["last"]


def mlp_weights(rng):
    wide = {name: np.hstack(matrices(rng, 2)) for name in ("gate", "up")}
    return wide | {"down": np.vstack(matrices(rng, 2)), "last": matrices(rng)}


def test_a_rotated_matrix_is_fitted_to_rotated_inputs(rng, hessians):
    w, samples = matrices(rng), batches(rng)
    leaf = calibrate(lambda p, x: x @ p["w"], {"w": w}, samples, rotate=True)["w"]
    signs = np.diag(np.asarray(leaf.matrix.transform.signs))
    hadamard = [[(-1) ** (i & j).bit_count() for j in range(WIDTH)] for i in range(WIDTH)]
    assert_saw(hessians["w"], np.concatenate(samples) @ signs @ hadamard / WIDTH**0.5)
    assert_close(values(leaf), w, 0.12)


def test_wide_layers_are_computed_again_and_solved_in_parts(rng, hessians, monkeypatch):
    live, solve = [], fitting.Fitter._solve

    def count_wide_arrays(*arguments):
        live.append(sum(array.shape == (TOKENS, 2 * WIDTH) for array in jax.live_arrays()))
        solve(*arguments)

    monkeypatch.setattr(fitting.Fitter, "_solve", count_wide_arrays)
    monkeypatch.setattr(fitting, "KEPT_BYTES", 0)
    monkeypatch.setattr(fitting, "SOLVED_WEIGHTS", WIDTH * WIDTH)
    params, samples = mlp_weights(rng), batches(rng)
    small = calibrate(lambda p, x: mlp(p, x)[:, :1], params, samples, {"down": None, "*": "int4"})
    assert live == [live[0]] * 3
    x, (gate, up) = (
        oracle.float64(np.concatenate(samples)),
        map(values, (small["gate"], small["up"])),
    )
    assert_close(gate, params["gate"], 0.12)
    assert_saw(hessians["last"], x + np.tanh(x @ gate) * (x @ up) @ params["down"])


def test_an_interrupted_run_resumes(rng, hessians, monkeypatch, tmp_path):
    def fn(params, x):
        return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) @ params["c"]

    def stop_at_c(self, matrix, *arguments):
        if matrix.name == "c":
            raise KeyboardInterrupt
        solve(self, matrix, *arguments)

    params, samples = dict(zip("abc", matrices(rng, 3), strict=True)), batches(rng)
    whole, solve, folder = calibrate(fn, params, samples), fitting.Fitter._solve, tmp_path / "new"
    with monkeypatch.context() as patch:
        patch.setattr(fitting.Fitter, "_solve", stop_at_c)
        with pytest.raises(KeyboardInterrupt):
            calibrate(fn, params, samples, resume=folder)
    _, second = sorted(folder.iterdir())
    second.write_bytes(second.read_bytes()[:100])
    hessians.clear()
    resumed = calibrate(fn, params, samples, resume=folder)
    assert list(hessians) == ["b", "c"]
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    hessians.clear()
    calibrate(fn, params, samples[::-1], resume=folder)
    assert list(hessians) == ["a", "b", "c"]
