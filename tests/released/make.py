"""Stores what the installed jaxq writes, and its public names: python make.py FOLDER.

Run it once for each release, on a build with CUDA and the oldest supported jax, so that every later
one can read the result. No GPU is needed.
"""

import dataclasses
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import flax.linen
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxq
import jaxq.linen
import jaxq.nnx
from jaxq._src.array.transform import InputTransform
from jaxq._src.cli.main import _parser

K, N = 256, 32
PUBLIC_MODULES = ("jaxq", "jaxq.export", "jaxq.io", "jaxq.linen", "jaxq.nnx", "jaxq.sharding")
PLATFORMS = ("cpu", "cuda")


def make_arrays(rng):
    def rounded(format, shape=(K, N), density=1.0, **options):
        w = rng.standard_normal(shape, np.float32) * (rng.random(shape) < density)
        return jaxq.quantize(w, format, **options)

    transform = InputTransform(
        jnp.asarray(rng.permutation(K), jnp.int32), jnp.asarray(rng.choice(np.int8([-1, 1]), K)), 4
    )
    return {
        "int8": rounded("int8"),
        "fp8": rounded("fp8", group_size=64),
        "int4": rounded("int4"),
        "int4_padded": rounded("int4", (K, N - 5), group_size=32, symmetric=False),
        "int4_stack": rounded("int4", (2, K, N)),
        "int4_transformed": dataclasses.replace(rounded("int4"), transform=transform),
        "int2": rounded("int2", group_size=64),
        "ternary": rounded("ternary"),
        "sub1": rounded("sub1", density=0.1),
    }


def program(x, arrays):
    """Reaches every FFI target: few tokens and many, quantized activations, and a gradient."""
    results = {name: x[:2] @ qw for name, qw in arrays.items()}
    results["many"] = jaxq.matmul(x, arrays["int4"], jnp.ones(N))
    results["activations"] = jaxq.matmul(x, arrays["int8"], activations="int8")
    results["ragged"] = jaxq.ragged_dot(x[:6], arrays["int4_stack"], jnp.array([2, 4]))
    results["gradient"] = jax.grad(lambda x: (x @ arrays["int4"]).sum())(x[:1])
    heads = jnp.tile(x.reshape(1, -1, 1, 64), (1, 2, 1, 1)).astype(jnp.bfloat16)
    results["attention"] = jaxq.dot_product_attention(heads / 4, heads, heads)[0, :8, 0]
    return results


def make_nnx():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Embed(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs))


def make_linen():
    return flax.linen.Sequential([flax.linen.Dense(N, kernel_init=jax.nn.initializers.ones)])


def parameters(function):
    """[name, kind, default] for each, where a required one has no default."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [describe_default(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def describe_default(value):
    plain = value is None or isinstance(value, bool | int | float | str | tuple)
    return repr(value) if plain else "an object"


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)} if callable(value) else {}
    own = [vars(base) for base in value.__mro__ if base.__module__.startswith("jaxq")]
    members = {name for names in own for name in (*names, *names.get("__annotations__", ()))}
    members = sorted(name for name in members if not name.startswith("_"))
    functions = [name for name in members if inspect.isfunction(getattr(value, name, None))]
    functions += [name for name in members if inspect.ismethod(getattr(value, name, None))]
    functions += [name for name in ("__init__", "__call__") if any(name in names for names in own)]
    methods = {name: parameters(getattr(value, name)) for name in functions}
    return {"members": members, "methods": methods}


def public_names():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {m.__name__: {name: describe(getattr(m, name)) for name in m.__all__} for m in modules}


def public_values():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    values = {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in values.items() if callable(value)}


def command_line():
    [commands] = [action for action in _parser()._actions if action.dest == "command"]
    return {
        name: [flag for action in parser._actions for flag in action.option_strings]
        for name, parser in commands.choices.items()
    }


def main(folder):
    import orbax.checkpoint as ocp

    folder.mkdir()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Programs would hold local paths.
    rng = np.random.default_rng(0)
    arrays, x = make_arrays(rng), rng.standard_normal((24, K), np.float32)
    expected = {"x": x} | {name: jaxq.dequantize(qw) for name, qw in arrays.items()}

    jaxq.save(folder / "arrays.safetensors", arrays)
    (folder / "arrays.pickle").write_bytes(pickle.dumps(arrays))
    (folder / "arrays.msgpack").write_bytes(flax.serialization.to_bytes(arrays))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "arrays.orbax", arrays)
    for platform in PLATFORMS:
        checks = jaxq.export.disabled_checks()
        export = jax.export.export(jax.jit(program), platforms=[platform], disabled_checks=checks)
        (folder / f"program.{platform}").write_bytes(export(x, arrays).serialize())

    model = jaxq.nnx.quantize_model(make_nnx(), "int4", group_size=32)
    trainable = jaxq.nnx.quantize_model(make_nnx(), "int4", group_size=32, trainable=True)
    tuned = jaxq.nnx.add_lora(model, rank=2, alpha=6, rngs=nnx.Rngs(1))
    adapters = nnx.state(tuned, nnx.LoRAParam)
    nnx.update(tuned, jax.tree.map(lambda a: a + 0.05, adapters))
    jaxq.save(folder / "nnx.safetensors", model)
    jaxq.save(folder / "adapters.safetensors", nnx.state(tuned, nnx.LoRAParam))
    models = {"nnx": model, "trainable": trainable, "tuned": tuned}
    for name, each in models.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(each))
        expected[name] = each(jnp.arange(4))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "nnx.orbax", nnx.state(model))

    variables = make_linen().init(jax.random.key(0), x)
    variables = jax.tree.map(lambda a: rng.standard_normal(a.shape, np.float32), variables)
    small, packed = jaxq.linen.quantize_model(make_linen(), variables, "int4", x)
    (folder / "linen.pickle").write_bytes(pickle.dumps((small, packed)))
    (folder / "linen.msgpack").write_bytes(flax.serialization.to_bytes(packed))
    jaxq.save(folder / "linen.safetensors", packed)
    expected["linen"] = small.apply(packed, x)

    for note in folder.glob("*.orbax/commit_success.txt"):  # So do these.
        note.write_bytes(b"")
    np.savez_compressed(folder / "expected.npz", **expected)
    (folder / "names.pickle").write_bytes(pickle.dumps(public_values()))
    interface = {"modules": public_names(), "commands": command_line()}
    (folder / "interface.json").write_text(json.dumps(interface) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
