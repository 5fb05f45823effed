"""gpt-oss's experts: MXFP4 `blocks` and `scales`, in transformers' names or the original ones."""

import re

import numpy as np

from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers
from jaxq._src.io.hugging_face.scaled import E8M0, MX, Scaled
from jaxq._src.io.hugging_face.settings import Settings, refuse_unknown

_PART = re.compile(r"(.+)([._])(blocks|scales)")
_BLOCK_BYTES = 16


def mxfp4_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, ())
    return gpt_oss_layers(shards)


def gpt_oss_layers(shards: Shards) -> Layers:
    stems = {
        match[1]: match[1] + match[2]
        for name, info in shards.tensors.items()
        if info.dtype in E8M0 and len(info.shape) > 2 and (match := _PART.fullmatch(name))
    }

    def describe(name: str) -> Layer:
        blocks, scales = stems[name] + "blocks", stems[name] + "scales"
        shapes = ((*(None,) * axes, _BLOCK_BYTES) for axes in (3, 2))
        *outer, count, _ = shards.expect(blocks, np.uint8, *shapes).shape
        shards.expect(scales, E8M0, (*outer, count))
        return Scaled(blocks, scales, "mxfp4", MX).describe(shards, (*outer, count * MX[1]))

    return list(stems), describe
