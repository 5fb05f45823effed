"""Writes the adapters in data/ with the peft package, and the logits that it computes with each.

The tests need only the files. These came from peft 0.22.0 and torch 2.13.0:

    python tests/io/peft/make.py
"""

import shutil
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import nn

DATA = Path(__file__).parent / "data"
VOCABULARY, WIDTH, HIDDEN = 64, 32, 48
ADAPTERS = {
    "plain": {"r": 2, "lora_alpha": 5, "target_modules": ["up", "down"], "lora_dropout": 0.1},
    "rslora": {
        "r": 3,
        "lora_alpha": 4,
        "use_rslora": True,
        "target_modules": r".*(up|1\.down|experts\.1)",
        "rank_pattern": {"layers.1.up": 2},
        "alpha_pattern": {"down": 1.5},
    },
    "embedding": {"r": 2, "lora_alpha": 3, "target_modules": ["embed_tokens", "lm_head"]},
    "dora": {"r": 1, "target_modules": ["lm_head"], "use_dora": True},
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        return x + torch.cat([e(rows) for e, rows in zip(self.experts, x.chunk(2), strict=True)])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Sequential(Layer(), Layer())
        self.model = nn.ModuleDict(
            {"embed_tokens": nn.Embedding(VOCABULARY, WIDTH), "layers": layers}
        )
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        generator = torch.Generator().manual_seed(0)
        for weights in self.parameters():  # Ternary, so that packing them loses nothing.
            weights.data = torch.randint(-1, 2, weights.shape, generator=generator) / 8

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, ids):
        return self.lm_head(self.model.layers(self.model.embed_tokens(ids)))


def main():
    torch.manual_seed(0)
    shutil.rmtree(DATA, ignore_errors=True)
    tensors = {name: (8 * weights).to(torch.int8) for name, weights in Model().state_dict().items()}
    tensors["ids"] = ids = torch.randint(VOCABULARY, (8,), dtype=torch.int32)
    for name, settings in ADAPTERS.items():
        model = peft.get_peft_model(Model(), peft.LoraConfig(**settings)).eval()
        for path, weights in model.named_parameters():
            if "lora_" in path:
                weights.data = torch.randn(weights.shape) / 8
        model.save_pretrained(DATA / name, save_embedding_layers=name == "embedding")
        (DATA / name / "README.md").unlink()
        tensors[f"logits.{name}"] = model(ids).detach()
    save_file(tensors, DATA / "base.safetensors")


if __name__ == "__main__":
    main()
