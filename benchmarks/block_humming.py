"""The block benchmark for Humming, vLLM's kernels: PyTorch, replayed from a CUDA graph."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from block_spec import BLOCK, PASSES, Case, count_blocks
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

Layer = Callable[[torch.Tensor], torch.Tensor]

DTYPES = {"fp8": "float8e4m3"}


def random_layer(case: Case, k: int, n: int) -> HummingLayer:
    weights = {"dtype": DTYPES.get(case.weights, case.weights), "group_size": case.group_size or 0}
    inputs = {"dtype": DTYPES.get(case.activations, case.activations)} if case.activations else None
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=weights, input_config=inputs, torch_dtype=torch.bfloat16
    ).cuda()
    layer.load_from_unquantized((torch.randn(n, k, device="cuda") * k**-0.5).bfloat16())
    layer.transform()
    return layer


def bind(layer: HummingLayer, m: int) -> Layer:
    """The layer with Humming's own choice of kernel for M, so that only that one is compiled."""
    choice = get_heuristics_config(layer.humming_config, shape_m=m)
    k = layer.shape_k
    return lambda y: layer(y.reshape(-1)[: m * k].reshape(m, k), tuning_config=choice)


def compile_kernel(layer: HummingLayer, m: int) -> None:
    bind(layer, m)(torch.zeros(m, layer.shape_k, dtype=torch.bfloat16, device="cuda"))


def make_timer(layers: list[HummingLayer], m: int) -> Callable[[], float]:
    x = torch.randn(m, BLOCK[0][0], dtype=torch.bfloat16, device="cuda")
    chain = [bind(layer, m) for layer in layers]

    def one_pass() -> torch.Tensor:
        return functools.reduce(lambda y, layer: layer(y), chain, x)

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
        raise FloatingPointError(f"the result at M={m} is not finite")

    def timer(_inputs: torch.Tensor = x) -> float:  # The graph reads x, so keep it alive.
        replay()
        start = time.perf_counter()
        replay()
        return 1e6 * (time.perf_counter() - start) / (PASSES * count_blocks(m))

    return timer


def prepare(case: Case, tokens: list[int]) -> dict[int, Callable[[], float]]:
    """For each M, a function that returns the microseconds per block."""
    layers = [random_layer(case, *shape) for shape in BLOCK * count_blocks(min(tokens))]
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(compile_kernel, w, m) for w in layers[: len(BLOCK)] for m in tokens]
    for job in jobs:
        job.result()
    return {m: make_timer(layers[: len(BLOCK) * count_blocks(m)], m) for m in tokens}
