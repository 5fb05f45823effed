"""The block benchmark for Humming, vLLM's kernels: PyTorch, replayed from a CUDA graph."""

import time
from collections.abc import Callable

import torch
from block_spec import BLOCK, PASSES, Case, count_blocks
from humming.layer import HummingLayer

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


def make_timer(layers: list[HummingLayer], m: int) -> Callable[[], float]:
    x = torch.randn(m, BLOCK[0][0], dtype=torch.bfloat16, device="cuda")

    def one_pass() -> torch.Tensor:
        y = x
        for layer in layers:
            y = layer(y.reshape(-1)[: m * layer.shape_k].reshape(m, layer.shape_k))
        return y

    one_pass()  # Compiles the kernels.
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
    return {m: make_timer(layers[: len(BLOCK) * count_blocks(m)], m) for m in tokens}
