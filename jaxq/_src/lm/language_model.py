"""`LanguageModel`: what `load` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxq._src.io.errors import PathLike
from jaxq._src.lm.generation.batch import History, run_batch
from jaxq._src.lm.generation.replies import Options, Reply, check_ids, is_one_prompt
from jaxq._src.lm.generation.runner import Runner
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.decoder import forward
from jaxq._src.lm.model.layout import Params, slots
from jaxq._src.lm.model.placement import outside_the_callers_mesh, spans_processes, to_host
from jaxq._src.lm.sources.saving import check_folder, companion_files, write_folder
from jaxq._src.lm.text.tokenizer import Tokenizer
from jaxq._src.ops.cached.cache import check_count


class LanguageModel:
    """A decoder with its weights and tokenizer. `jaxq.lm.load` makes one.

    Attributes:
        config: its sizes, such as `vocabulary`, `context` and `width`.
        params: its weights, under transformers' names. Matrices are [inputs, outputs].
        tokenizer: has `encode(text)`, `encode_chat(messages)` and `decode(ids)`.
    """

    def __init__(
        self,
        config: Config,
        fields: dict[str, Any],
        params: Params,
        tokenizer: Tokenizer,
        cache: str,
        mesh: Mesh | None = None,
    ) -> None:
        self.config, self.params, self.tokenizer = config, params, tokenizer
        self._fields, self._mesh = fields, mesh
        self._runner = Runner(config, params, cache, mesh)

    @outside_the_callers_mesh()
    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
        template_args: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """The reply to a prompt, or a list of the replies to a list of prompts.

        Args:
            prompts: each is text to continue, a list of messages such as `{"role": "user",
                "content": "Hello"}` for the chat template, or token ids, which get ids in reply.
            max_new_tokens: for each reply. One also ends where the model's context does.
            temperature: 0 takes the likeliest token. Above 0, tokens are drawn at random.
            top_k: draw only from this many of the likeliest tokens.
            top_p: draw only from the fewest tokens whose probabilities add up to this.
            min_p: draw only from tokens with at least this share of the likeliest's probability.
            repetition_penalty: above 1, it makes the tokens of the prompt and reply less likely.
            seed: makes the draws repeatable. Each prompt of a list has its own.
            stop: strings that end a reply, and are left out of it.
            stop_tokens: ids that do the same, besides the model's own.
            ignore_eos: do not stop at the model's own.
            chat: put text into the chat template, as a user's message.
            template_args: more variables for the template, such as `tools` or `enable_thinking`.
            batch_size: the most prompts to decode at once. By default 16, or 8 on a CPU, or as
                many as fit. A row that has finished takes the next prompt.
        """
        drawing = temperature, top_k, top_p, min_p, repetition_penalty, seed
        stopping = stop, stop_tokens, ignore_eos
        options = Options(max_new_tokens, *drawing, *stopping, chat, template_args)
        most_rows = None if batch_size is None else check_count(batch_size, "batch_size")
        is_single = is_one_prompt(prompts)
        replies = [self._reply(prompts, options)] if is_single else self._replies(prompts, options)
        if replies:
            for _ in run_batch(self._runner, replies, options.sampler(), most_rows):
                pass
        results = ["".join(reply.take()) if reply.is_text else reply.take() for reply in replies]
        return results[0] if is_single else results

    def stream(self, prompt: Any, max_new_tokens: int = 128, **options: Any) -> Iterator[Any]:
        """`generate`'s reply to one prompt as it comes, in whole characters or in token ids."""
        checked = Options(max_new_tokens, **options)
        if not is_one_prompt(prompt):
            raise TypeError("stream takes one prompt; generate takes a list of them")
        grown = stream_reply(self, self._reply(prompt, checked), checked)
        return (piece for pieces in grown for piece in pieces)

    @outside_the_callers_mesh()
    def logits(self, ids: ArrayLike) -> jax.Array:
        """Token ids [batch, tokens] -> float32 [batch, tokens, vocabulary], through the cache."""
        checked = check_ids(ids, self.config, "ids", rank=2)
        if (tokens := checked.shape[1]) > self.config.context:
            raise ValueError(
                f"ids has {tokens} tokens, but the model's context is {self.config.context}"
            )
        if checked.size == 0:
            return jnp.zeros((*checked.shape, self.config.vocabulary), jnp.float32)
        return jnp.concatenate(self._runner.logits(checked), axis=1)[:, :tokens]

    def apply(
        self, params: Params, ids: jax.Array, attention: Callable[..., jax.Array] | None = None
    ) -> jax.Array:
        """`logits` as a pure function, for `jaxq.accelerate`, `jaxq.report` and `jax.grad`.

        Args:
            attention: replaces causal attention. It takes rotated `q`, `k` and `v`, and by keyword
                `scale`, and `window` and `sinks` in a layer that has them.
        """
        return forward(self.config, params, ids, attention)

    @outside_the_callers_mesh()
    def with_params(self, params: Params) -> "LanguageModel":
        """The same model with other weights of the same shapes, float or from `jaxq.pack`."""
        shapes = {slot.name: slot.shape for slot in slots(self.config, params)}
        for name in sorted(shapes.keys() | params.keys()):
            if (shape := getattr(params.get(name), "shape", None)) != shapes.get(name):
                raise ValueError(f"params[{name!r}] has shape {shape}, not {shapes.get(name)}")
        placed = jax.tree.map(
            lambda w: w if isinstance(w, jax.Array) else self._runner.put(w), params
        )
        cache = self._runner.cache_format
        return LanguageModel(self.config, self._fields, placed, self.tokenizer, cache, self._mesh)

    @outside_the_callers_mesh()
    def save(self, folder: PathLike) -> None:
        """Writes the weights as they are, the settings and the tokenizer, for `load`.

        It replaces a model that jaxq wrote there, and no other. If the mesh spans processes, all
        must call it, and the first writes.
        """
        is_shared = spans_processes(self._mesh)
        path = check_folder(folder)
        files = companion_files(self._fields, self.tokenizer, self.params)
        if not is_shared or jax.process_index() == 0:
            write_folder(path, self.config, self.params, files)
        else:
            for slot in slots(self.config, self.params):
                to_host(self.params[slot.name])
        if is_shared:
            multihost_utils.sync_global_devices("jaxq.lm.save")

    def __repr__(self) -> str:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.params))
        layers = len(self.config.layers)
        return f"LanguageModel({self.config.model_type}, {layers} layers, {size / 1e6:.1f} MB)"

    def _reply(self, prompt: Any, options: Options) -> Reply:
        return Reply(prompt, options, self.config, self.tokenizer)

    def _replies(self, prompts: Iterable[Any], options: Options) -> list[Reply]:
        replies = []
        for index, prompt in enumerate(prompts):
            try:
                replies.append(self._reply(prompt, options))
            except ValueError as error:
                raise ValueError(f"prompts[{index}]: {error}") from error
        return replies


def stream_reply(
    model: LanguageModel, reply: Reply, options: Options, history: History | None = None
) -> Iterator[list[Any]]:
    """Yields the new pieces, if any, after the prompt and after each burst of steps."""
    progress = run_batch(model._runner, [reply], options.sampler(), history=history)
    while True:
        with outside_the_callers_mesh():  # Not across the yield, where the caller's code runs.
            if next(progress, "finished") == "finished":
                return
        yield reply.take()
