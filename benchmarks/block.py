"""Microseconds for a block, Llama-3-8B's four matmuls, on a GPU: jaxq beside its peers.

A case is `contender:weights` or `contender:weights:activations`, such as `jaxq:int4`, or
`jaxq:int4/32z` for groups of 32 with zeros. The peers are optional:
`pip install qwix humming-kernels`. docs/performance.md describes the method.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import pathlib
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from block_spec import Case, settled

DEFAULT_CASES = (
    "jax:bf16",
    "qwix:int4",
    "humming:int4",
    "jaxq:int4",
    "floor:int4",
    "humming:int8",
    "jaxq:int8",
)

SWEEP = sorted([2**i for i in range(14)] + [17, 33, 100, 1000])

Table = dict[str, dict[int, float]]


def serve(case: Case, tokens: list[int], parent: Connection) -> None:
    """Prepares one case, then times it at each M that the parent asks for."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        module = "block_humming" if case.contender == "humming" else "block_jax"
        timers: dict[int, Callable[[], float]] = importlib.import_module(module).prepare(
            case, tokens
        )
    except ImportError as error:
        parent.send(f"skipped, since {error.name} is not installed")
        return
    except Exception:
        parent.send(f"failed:\n{traceback.format_exc()}")
        return
    parent.send(None)
    while m := parent.recv():
        parent.send(settled(timers[m]))


def start(cases: list[Case], tokens: list[int]) -> dict[str, Connection]:
    """Cases compile side by side, each in a process of its own."""
    context = multiprocessing.get_context("spawn")
    workers = {}
    for case in cases:
        workers[str(case)], child = context.Pipe()
        context.Process(target=serve, args=(case, tokens, child), daemon=True).start()
        child.close()
    return workers


def is_ready(name: str, worker: Connection) -> bool:
    problem = worker.recv()
    print(name, problem or "is ready", file=sys.stderr)
    return not problem


def measure(workers: dict[str, Connection], tokens: list[int], rounds: int) -> Table:
    """The cases take turns, on an otherwise idle GPU."""
    table: Table = {name: {} for name in workers}
    for m in tokens:
        samples: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                worker.send(m)
                samples[name].append(worker.recv())
        for name, times in samples.items():
            table[name][m] = sorted(times)[len(times) // 2]
    for worker in workers.values():
        worker.send(None)
    return table


def print_table(table: Table, tokens: list[int]) -> None:
    print(f"| M | {' | '.join(table)} |")
    print("|---" * (1 + len(table)) + "|")
    for m in tokens:
        print(f"| {m} | {' | '.join(f'{times[m]:.1f}' for times in table.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Case.parse, nargs="+", default=None)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16], help="the values of M")
    parser.add_argument(
        "--sweep", dest="tokens", action="store_const", const=SWEEP, help="M from 1 to 8192"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is reported")
    parser.add_argument("--json", type=pathlib.Path, help="also write the figures here")
    parser.add_argument("--plot", type=pathlib.Path, help="also draw them here, with matplotlib")
    args = parser.parse_args()

    cases = args.cases or [Case.parse(text) for text in DEFAULT_CASES]
    workers = start(cases, args.tokens)
    ready = {name: worker for name, worker in workers.items() if is_ready(name, worker)}
    table = measure(ready, args.tokens, args.rounds)
    print_table(table, args.tokens)
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    if args.plot:
        importlib.import_module("block_plot").draw(table, args.plot)


if __name__ == "__main__":
    main()
