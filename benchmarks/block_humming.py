"""The block benchmark for Humming, vLLM's kernels: PyTorch, replayed from a CUDA graph.

On Hopper, Humming's settings for Ampere can beat its defaults, so each matrix takes the faster.
"""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from block_spec import BLOCK, PASSES, Case, count_blocks
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from humming.tune.sm8x import Sm80Heuristics

Setting = dict[str, Any]

DTYPES = {"fp8": "float8e4m3", "mxfp4": "float4e2m1", "nvfp4": "float4e2m1"}
SCALE_DTYPES = {"mxfp4": "float8e8m0", "nvfp4": "float8e4m3"}
MAX_AMPERE_TOKENS = 128  # Beyond this those settings take nearly twice as long.


def random_layer(case: Case, k: int, n: int) -> HummingLayer:
    weights = {
        "dtype": DTYPES.get(case.format, case.format),
        "group_size": case.group_size or 0,
        "scale_dtype": SCALE_DTYPES.get(case.format),
        "has_zero_point": case.has_zeros,
        "is_fp_zero_point": case.has_zeros,
    }
    inputs = {"dtype": DTYPES.get(case.activations, case.activations)} if case.activations else None
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=weights, input_config=inputs, torch_dtype=torch.bfloat16
    ).cuda()
    layer.load_from_unquantized((torch.randn(n, k, device="cuda") * k**-0.5).bfloat16())
    layer.transform()
    return layer


def settings_for(case: Case, layer: HummingLayer, m: int) -> list[Setting]:
    config = layer.humming_config
    settings = [get_heuristics_config(config, shape_m=m)]
    if m <= MAX_AMPERE_TOKENS and not case.activations:
        settings.append(Sm80Heuristics.get_config(config, shape_m=m) | {"mma_type": "mma"})
    return settings


def multiply(y: torch.Tensor, layer: HummingLayer, m: int, setting: Setting) -> torch.Tensor:
    k = layer.shape_k
    return layer(y.reshape(-1)[: m * k].reshape(m, k), tuning_config=setting)


def random_tokens(m: int, k: int) -> torch.Tensor:
    return torch.randn(m, k, dtype=torch.bfloat16, device="cuda")


def graph_timer(one_pass: Callable[[], torch.Tensor]) -> Callable[[], float]:
    """A function that returns the microseconds per pass."""
    one_pass()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = one_pass()

    def replay() -> None:
        for _ in range(PASSES):
            graph.replay()
        torch.cuda.synchronize()

    replay()
    if not result.isfinite().all():
        raise FloatingPointError("a result is not finite")

    def timer(_inputs: object = one_pass) -> float:  # Keeps alive what the graph reads.
        replay()
        start = time.perf_counter()
        replay()
        return 1e6 * (time.perf_counter() - start) / PASSES

    return timer


def fastest_setting(case: Case, alike: list[HummingLayer], m: int) -> Setting:
    x = random_tokens(m, alike[0].shape_k)

    def microseconds(setting: Setting) -> float:
        timer = graph_timer(lambda: [multiply(x, layer, m, setting) for layer in alike][-1])
        return min(timer() for _ in range(3))

    return min(settings_for(case, alike[0], m), key=microseconds)


def make_timer(case: Case, layers: list[HummingLayer], m: int) -> Callable[[], float]:
    @functools.cache  # On first use, when the other cases have left the GPU idle.
    def tuned() -> Callable[[], float]:
        best = [fastest_setting(case, layers[i :: len(BLOCK)], m) for i in range(len(BLOCK))]
        x = random_tokens(m, BLOCK[0][0])

        def one_pass() -> torch.Tensor:
            y = x
            for index, layer in enumerate(layers):
                y = multiply(y, layer, m, best[index % len(BLOCK)])
            return y

        return graph_timer(one_pass)

    return lambda: tuned()() / count_blocks(m)


def prepare(case: Case, tokens: list[int]) -> dict[int, Callable[[], float]]:
    """For each M, a function that returns the microseconds per block."""
    layers = [random_layer(case, *shape) for shape in BLOCK * count_blocks(min(tokens))]
    with ThreadPoolExecutor() as pool:
        compiling = [
            pool.submit(multiply, random_tokens(m, layer.shape_k), layer, m, setting)
            for layer in layers[: len(BLOCK)]
            for m in tokens
            for setting in settings_for(case, layer, m)
        ]
    for job in compiling:
        job.result()
    return {m: make_timer(case, layers[: len(BLOCK) * count_blocks(m)], m) for m in tokens}
