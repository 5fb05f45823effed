"""Calls of attention, and two float64 NumPy answers to each: the exact one, and the quantized."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from gpus import skip_without_attention_kernels
from jaxq._src.runtime import native
from oracle import BF16, E4M3, F16, F32

MIN_COSINE = 0.999
MAX_RELATIVE_L1 = {"fp8": 0.05, "f16": 0.03}
# From the model of the quantization: the result's own rounding, and codes that fall near a tie.
MAX_L1_FROM_MODEL = 0.004


@dataclasses.dataclass
class Call:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    q_lengths: list | None = None
    kv_lengths: list | None = None
    causal: bool = False
    pv: str = "fp8"
    scale: float | None = None

    def __str__(self):
        return (
            f"{self.q.dtype} q {self.q.shape}, k {self.k.shape}, lengths {self.q_lengths} and "
            f"{self.kv_lengths}, causal={self.causal}, pv={self.pv}, scale={self.scale}"
        )

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arrays(self):
        lengths = (None if x is None else np.int32(x) for x in (self.q_lengths, self.kv_lengths))
        return self.q, self.k, self.v, *lengths

    def attend(self, q, k, v, q_lengths, kv_lengths):
        return jaxq.dot_product_attention(
            q,
            k,
            v,
            scale=self.scale,
            is_causal=self.causal,
            query_seq_lengths=q_lengths,
            key_value_seq_lengths=kv_lengths,
            pv=self.pv,
        )

    @property
    def result_shape(self):
        return *self.q.shape[:-1], self.v.shape[-1]

    def valid(self):
        """For each sequence, how many queries give a result and how many keys they see."""
        batch, tokens = self.q.shape[:2]
        queries = np.clip(self.q_lengths or [tokens] * batch, 0, tokens)
        keys = np.clip(self.kv_lengths or [self.k.shape[1]] * batch, 0, self.k.shape[1])
        keys = np.minimum(keys, queries) if self.causal else keys
        return list(zip(np.where(keys > 0, queries, 0), keys, strict=True))

    def padded_with(self, filler):
        q, k, v = self.q.copy(), self.k.copy(), self.v.copy()
        for index, (queries, keys) in enumerate(self.valid()):
            q[index, queries:] = k[index, keys:] = v[index, keys:] = filler
        return self.but(q=q, k=k, v=v)


def gaussian(rng, queries, keys, *, batch=1, heads=(2, 1), dim=64, dtype=BF16, **options):
    q = rng.standard_normal((batch, queries, heads[0], dim), np.float32).astype(dtype)
    k, v = rng.standard_normal((2, batch, keys, heads[1], dim), np.float32).astype(dtype)
    return Call(q, k, v, **options)


def with_value_width(rng, call, width):
    return call.but(v=rng.standard_normal((*call.v.shape[:-1], width)).astype(call.v.dtype))


def long_tail(keys=100_000, **options):
    """One key, the first, the middle or the last, has a large logit, and all the others are equal.

    From query to query it is 0 to 21 above theirs. Channel 0 of the result is the sum of all the
    weights, and channel 1 that of the equal keys.
    """
    q = np.zeros((3, 16, 1, 4), F32)
    k, v = np.zeros((2, 3, keys, 1, 4), F32)
    q[:, :, 0, 0] = np.linspace(0, 21, 16)
    v[..., :2] = 1
    for index, large in enumerate((0, keys // 2, keys - 1)):
        k[index, large, 0, 0], v[index, large, 0, 1] = 2, 0
    return Call(*(x.astype(F16) for x in (q, k, v)), **options)


def check_long_tail(call, result):
    expected = exact(call)
    np.testing.assert_allclose(result[..., 0], 1, rtol=0, atol=2**-10, err_msg=str(call))
    # Only the equal keys in the large one's tile, about one in 800, may round to nothing.
    np.testing.assert_allclose(result[..., 1], expected[..., 1], rtol=0.01, err_msg=str(call))


def with_key_offset(rng, call, size=30):
    offset = size * rng.standard_normal((len(call.k), 1, *call.k.shape[2:]))
    return call.but(k=(call.k.astype(np.float64) + offset).astype(call.k.dtype))


def for_each_head(call, attend):
    """`attend(q, k, v, visible, scale)` sees only the valid tokens of one head, in float64."""
    result = np.zeros(call.result_shape)
    heads, dim = call.q.shape[2:]
    scale = dim**-0.5 if call.scale is None else call.scale
    for index, (queries, keys) in enumerate(call.valid()):
        visible = np.tri(queries, keys, 0 if call.causal else keys, bool)
        for head in range(heads if queries else 0):
            shared = head // (heads // call.k.shape[2])
            q = call.q[index, :queries, head].astype(np.float64)
            k, v = (x[index, :keys, shared].astype(np.float64) for x in (call.k, call.v))
            result[index, :queries, head] = attend(q, k, v, visible, scale)
    return result


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def exact(call):
    def attend(q, k, v, visible, scale):
        return softmax(np.where(visible, q @ k.T * scale, -np.inf)) @ v

    return for_each_head(call, attend)


def to_grid(x, peak, largest, round):
    """Ties are common among 16-bit inputs, so the codes are found in float32, as specified."""
    peak = np.maximum(peak, 2.0**-110)
    return round(np.float32(x) * (np.float32(largest) / np.float32(peak))) * (peak / largest)


def quantized(call, pv):
    def narrow(x):
        return x.astype(E4M3 if pv == "fp8" else F16).astype(np.float64)

    def attend(q, k, v, visible, scale):
        signs = np.array([[1, 1], [1, -1]])
        rotation = np.kron(np.eye(32), np.kron(signs, signs) / 2)[: q.shape[1]]
        q, k = q @ rotation, (k - k.mean(0)) @ rotation
        q = to_grid(q, np.abs(q).max(1, keepdims=True), 127, np.rint)
        index = np.arange(len(k))
        classes = index // 128 * 4 + index % 8 // 2
        peaks = np.zeros(classes.max() + 1)
        np.maximum.at(peaks, classes, np.abs(k).max(1))
        k = to_grid(k, peaks[classes, None], 127, np.rint)
        v = to_grid(v, np.abs(v).max(0), 448, narrow)

        logits = np.where(visible, q @ k.T * scale, -np.inf)
        # Each weight is rounded relative to the largest of its tile, unless that is more than 40
        # octaves under the largest so far.
        tops = np.maximum.reduceat(logits, index[::128], axis=1)
        tops = np.maximum(tops, np.maximum.accumulate(tops, axis=1) - 40 * np.log(2))
        tops = tops[:, index // 128]
        weights = narrow(448 * np.exp(logits - tops)) * np.exp(tops - tops.max(1, keepdims=True))
        return weights @ v / weights.sum(1, keepdims=True)

    return for_each_head(call, attend)


def exact_gradients(call, cotangent):
    """Of `(exact(call) * cotangent).sum()`, for q, k and v."""
    gradients = dq, dk, dv = [np.zeros(x.shape) for x in (call.q, call.k, call.v)]
    heads, dim = call.q.shape[2:]
    scale = dim**-0.5 if call.scale is None else call.scale
    for index, (queries, keys) in enumerate(call.valid()):
        visible = np.tri(queries, keys, 0 if call.causal else keys, bool)
        for head in range(heads if queries else 0):
            own = np.s_[index, :queries, head]
            shared = np.s_[index, :keys, head // (heads // call.k.shape[2])]
            q, k, v, dy = map(
                np.float64, (call.q[own], call.k[shared], call.v[shared], cotangent[own])
            )
            weights = softmax(np.where(visible, q @ k.T * scale, -np.inf))
            pull = dy @ v.T
            dlogits = weights * (pull - (weights * pull).sum(1, keepdims=True)) * scale
            dq[own] = dlogits @ k
            dk[shared] += dlogits.T @ q
            dv[shared] += weights.T @ dy
    return gradients


def relative_l1(actual, expected):
    return np.abs(np.float64(actual) - expected).sum() / np.abs(expected).sum()


def cosine(actual, expected):
    actual = np.float64(actual)
    return np.vdot(actual, expected) / (np.linalg.norm(actual) * np.linalg.norm(expected))


def run(calls, kernel="auto"):
    """All in one jit."""

    def attend_all(arrays):
        return [call.attend(*own) for call, own in zip(calls, arrays, strict=True)]

    with jaxq.use_kernel(kernel):
        return jax.device_get(jax.jit(attend_all)([call.arrays() for call in calls]))


def run_alone(call):
    """Outside jit, so that calls of the same shapes and options are compiled once."""
    with quantizing():
        return np.asarray(call.attend(*call.arrays()))


def quantizing():
    """A context in which a GPU quantizes short queries too, as a CPU does."""
    skip_without_attention_kernels()
    return jaxq.use_kernel("mma")


def pv_used(call):
    on_gpu, architecture = jax.default_backend() == "gpu", native.cuda_device()[0]
    return "f16" if on_gpu and (architecture < 89 or 100 <= architecture < 120) else call.pv


def check(call, result, with_model=True):
    """Against exact attention, and more closely against the model of the quantization."""
    assert (result.shape, result.dtype) == (call.result_shape, call.q.dtype), str(call)
    result, expected = result.astype(np.float64), exact(call)
    assert np.isfinite(result).all(), str(call)
    assert not result[~expected.any(axis=-1)].any(), f"{call}: some rows should be zero"
    if not expected.any():
        return
    assert cosine(result, expected) >= MIN_COSINE, str(call)
    assert relative_l1(result, expected) <= MAX_RELATIVE_L1[call.pv], str(call)
    if with_model:
        model = quantized(call, pv_used(call))
        for index in np.flatnonzero(model.any(axis=(1, 2, 3))):
            error = relative_l1(result[index], model[index])
            assert error <= MAX_L1_FROM_MODEL, f"{call}: sequence {index}"


def awkward_lengths(rng, **options):
    """One call, with lengths around the edges of tiles and of blocks of queries, and beyond."""
    lengths = [(1, 1), (63, 65), (65, 63), (64, 128), (129, 127), (128, 129), (191, 193)]
    lengths += [(193, 192), (0, 100), (100, 0), (-5, 7), (7, -5), (2**31 - 1, 2**31 - 1)]
    q_lengths, kv_lengths = map(list, zip(*lengths, strict=True))
    call = gaussian(rng, 200, 260, batch=len(lengths), **options)
    return call.but(q_lengths=q_lengths, kv_lengths=kv_lengths)


def paddings(call):
    """The call with each thing that padding may hold. All must give the same bits."""
    largest = jnp.finfo(call.q.dtype).max
    return [call.padded_with(filler) for filler in (0, np.nan, np.inf, -largest)]


def zero_inputs(call):
    return [call.but(**{name: np.zeros_like(getattr(call, name))}) for name in "qkv"]


def huge_logits(call):
    sizes = [30, 1e4] if call.q.dtype == F16 else [30, 1e4, 1e15, 1e36]
    return [
        call.but(**{x: (getattr(call, x).astype(F32) * size).astype(call.q.dtype) for x in "qk"})
        for size in sizes
    ]
