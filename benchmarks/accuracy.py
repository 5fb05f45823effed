"""Mean KL and size of stored models, jaxq's or llama.cpp's, all scored by `jaxq evaluate`'s code.

A size is that of the layers' matrices, with all their scales: in a GGUF file as it is stored.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import jaxq.lm
from jaxq._src.lm.model.layout import Kind
from jaxq._src.lm.scoring import cut_into_chunks, score
from jaxq._src.lm.sources.checkpoint import open_checkpoint

Point = tuple[str, float, float]  # A model's name, its bits and its KL.


class Remembering:
    """A model that computes each chunk's logits once."""

    def __init__(self, model: jaxq.lm.LanguageModel) -> None:
        self._model, self._logits = model, {}

    def logits(self, ids: np.ndarray) -> np.ndarray:
        if (key := ids.tobytes()) not in self._logits:
            self._logits[key] = np.asarray(self._model.logits(ids))
        return self._logits[key]


def mean_bits(path: Path, model: jaxq.lm.LanguageModel) -> float:
    layers = [
        (slot, parts)
        for slot, parts in open_checkpoint(path).tensors
        if slot.kind == Kind.MATRIX and slot.role != "head"
    ]
    if path.suffix == ".gguf":
        nbytes = sum(part.entry.nbytes for _, parts in layers for part in parts)
    else:
        nbytes = sum(model.params[slot.name].matrix.nbytes for slot, _ in layers)
    return 8 * nbytes / sum(math.prod(slot.shape) for slot, _ in layers)


def draw(curves: dict[str, list[Point]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    panel = figure.subplots()
    for label, points in curves.items():
        names, bits, divergences = zip(*sorted(points, key=lambda point: point[1]), strict=True)
        panel.plot(bits, divergences, marker="o", label=label)
        for name, *place in zip(names, bits, divergences, strict=True) if label != "jaxq" else ():
            panel.annotate(name, place, (5, 3), textcoords="offset points", fontsize=8)
    panel.set(xlabel="bits per weight", ylabel="mean KL", yscale="log", title=title)
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="the float model")
    parser.add_argument("models", type=Path, nargs="+", help="folders of jaxq's, and GGUF files")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--chunks", type=int, default=16, help="the most of each text")
    parser.add_argument("--plot", type=Path, help="an image of the first text's KL against bits")
    args = parser.parse_args()

    exact = jaxq.lm.load(args.reference, None, "float32")
    texts = [path.read_text(encoding="utf-8-sig") for path in args.texts]
    chunks = [cut_into_chunks(text, exact.config, exact.tokenizer)[: args.chunks] for text in texts]
    reference, curves = Remembering(exact), {}
    print(f"| model | bits | {' | '.join(path.stem for path in args.texts)} |")
    print("|---" * (2 + len(texts)) + "|")
    for path in args.models:
        model = jaxq.lm.load(path, dtype="float32")
        bits, found = (
            mean_bits(path, model),
            [score(model, reference, c).divergences for c in chunks],
        )
        cells = (f"{kl.mean():.4f} ± {kl.std(ddof=1) / math.sqrt(len(kl)):.4f}" for kl in found)
        print(f"| {path.name} | {bits:.3f} | {' | '.join(cells)} |", flush=True)
        curve = curves.setdefault("llama.cpp" if path.suffix == ".gguf" else "jaxq", [])
        curve.append((path.stem, bits, found[0].mean()))
    if args.plot:
        draw(curves, args.reference, args.plot)


if __name__ == "__main__":
    main()
