"""How a quantized layer holds a low-rank adapter."""

from typing import Any

from flax import nnx

from jaxq._src.accelerate.adapters import Adapter


class Adaptable(nnx.Module):
    """A layer that may have the LoRAParams `lora_a` and `lora_b`.

    Their factor is metadata of `lora_b`. So it goes wherever a state with the adapters goes, and
    no optimizer changes it.
    """

    lora_a: nnx.LoRAParam[Any]
    lora_b: nnx.LoRAParam[Any]

    @property
    def lora_scale(self) -> float:
        scale: float = self.lora_b.get_metadata("lora_scale")
        return scale

    @lora_scale.setter
    def lora_scale(self, scale: float) -> None:
        self.lora_b.set_metadata("lora_scale", float(scale))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "lora_scale" in state:  # Release 0.1.0's pickles hold it as an attribute.
            self.lora_scale = vars(self).pop("lora_scale")


def find_adapter(layer: Any) -> Adapter | None:
    if not isinstance(layer, Adaptable) or "lora_b" not in vars(layer):
        return None
    return Adapter(layer.lora_a[...], layer.lora_b[...], layer.lora_scale)


def attach_adapter(layer: Any, adapter: Adapter) -> None:
    layer.lora_a, layer.lora_b = nnx.LoRAParam(adapter.a), nnx.LoRAParam(adapter.b)
    layer.lora_scale = adapter.scale


def remove_adapter(layer: Any) -> None:
    del layer.lora_a, layer.lora_b
