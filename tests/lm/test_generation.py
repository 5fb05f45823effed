"""`generate` and `stream`, on a tiny model with a window."""

import collections
import functools
import itertools
import re

import jax
import numpy as np
import pytest

import jaxq.lm
from jaxq._src.lm.generation import programs
from jaxq._src.lm.generation.batch import History
from jaxq._src.lm.generation.replies import Options, Reply
from jaxq._src.lm.generation.runner import Pace
from jaxq._src.lm.generation.sampling import Sampler, new_rows
from jaxq._src.lm.language_model import stream_reply
from jaxq._src.lm.model.config import parse_config
from jaxq._src.lm.model.decoder import forward
from jaxq._src.lm.model.layout import by_role, slots
from jaxq._src.runtime import native
from language_models import copy_model, float_model, tensors_of

PROMPTS = ["a", "the quick brown fox " * 5, "été", "b c", "over the lazy dog"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return jaxq.lm.load(folder, None, "float32")


@pytest.fixture
def compiled():
    """The list that each compilation is added to."""
    events = []

    def listen(event, *_, **keywords):
        if event.endswith("backend_compile_duration"):
            events.append(keywords)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_greedy_takes_the_likeliest_tokens(model, rng):
    prompt = rng.integers(48, size=70).tolist()  # More than a chunk on a CPU.
    reply = model.generate(prompt, 10, ignore_eos=True)
    logits = jax.jit(model.apply)(model.params, np.array([prompt + reply]))
    assert reply == np.argmax(logits[0, 69:-1], axis=-1).tolist()


@pytest.mark.parametrize("pace", [None, Pace((4, 64), 3, 2)], ids=["usual", "in_bursts"])
def test_alone_in_a_batch_and_streamed(model, monkeypatch, pace):
    ids = [model.tokenizer.encode(prompt) for prompt in PROMPTS]
    free = [model.generate(prompt, 11, ignore_eos=True) for prompt in ids]
    stops = {2, free[0][0], free[1][4]}  # So that rows finish at different times, one at once.
    expected = [list(itertools.takewhile(lambda t: t not in stops, reply)) for reply in free]
    assert len(set(map(len, expected))) > 2
    if pace:
        monkeypatch.setattr(model._runner, "pace", pace)
    generate = functools.partial(model.generate, max_new_tokens=11, stop_tokens=stops)
    assert generate(ids, batch_size=2) == generate(ids, batch_size=1) == expected
    texts = generate(PROMPTS, batch_size=2)
    assert texts == [generate(prompt) for prompt in PROMPTS]
    assert texts == ["".join(model.stream(p, 11, stop_tokens=stops)) for p in PROMPTS]


def test_a_new_length_compiles_nothing(model, compiled):
    jax.jit(lambda x: x + 1)(0)
    assert compiled
    model.generate([[3], [4], [5]], 2, batch_size=2, ignore_eos=True)
    model.generate([3], 2, ignore_eos=True)
    compiled.clear()
    for length in (2, 64, 65, 200):
        model.generate([3] * length, 1 + length // 10)
        model.generate([[3] * length, [4]], 3)
    assert compiled == []


def test_a_seed_decides_the_draws_wherever_a_prompt_runs(model):
    draw = functools.partial(
        model.generate, max_new_tokens=8, temperature=2, repetition_penalty=1.3, ignore_eos=True
    )
    replies = draw([[5, 6]] * 3, seed=1, batch_size=1)
    assert len(set(map(tuple, replies))) == 3
    assert draw([[5, 6]] * 3, seed=1, batch_size=2) == replies
    assert draw([5, 6], seed=1) == replies[0] != draw([5, 6], seed=2)


def test_a_stop_string_is_left_out(model):
    text = model.generate("a", 30, ignore_eos=True)
    stop = text[6:9]
    assert model.generate("a", 30, ignore_eos=True, stop=stop) == text[: text.index(stop)]


def test_messages_go_through_the_chat_template(model):
    messages = [{"role": "user", "content": "hi"}]
    assert model.tokenizer.encode_chat(messages) == model.tokenizer.encode("<s>u:hi\na:")
    expected = model.generate("<s>u:hi\na:", 6)
    assert model.generate(messages, 6) == model.generate("hi", 6, chat=True) == expected
    assert model.generate([messages], 6) == [expected]
    assert model.generate([]) == []


def test_a_history_spares_the_tokens_that_it_shares(model):
    history, options = History(), Options(5, ignore_eos=True)

    def turn(prompt):
        reply = Reply(prompt, options, model.config, model.tokenizer)
        list(stream_reply(model, reply, options, history))
        assert reply.tokens == model.generate(prompt, 5, ignore_eos=True)
        return prompt + reply.tokens

    first = turn([3, 4, 5])
    second = turn([*first, 9, 10])
    assert history.skipped == 7
    turn([*second[:4], 47 - second[4], 8])
    assert history.skipped == 4
    turn(second[:3])
    assert history.skipped == 2


def test_a_reply_ends_with_the_context(model):
    with pytest.warns(UserWarning, match="cut off at the end of the model's context"):
        assert len(model.generate([3] * 253, 10**9, ignore_eos=True)) == 3


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, "^the prompt is empty$"),
        (["a", []], {}, ValueError, r"prompts\[1\]: the prompt is empty"),
        ("x" * 256, {}, ValueError, "256 tokens, which leaves no room in the model's context"),
        ([1, 48], {}, ValueError, "has the token 48, but the vocabulary has 48"),
        ([1.5], {}, ValueError, "must be integers"),
        (None, {}, TypeError, "a prompt must be a string"),
        ("\udcff", {}, ValueError, "not valid UTF-8"),
        ([{"content": "a"}], {}, ValueError, "each message must be a dict with a 'role'"),
        ([1], {"stop": "a"}, ValueError, "need a prompt of text"),
        ("a", {"stop": ""}, ValueError, "stop must be strings that are not empty"),
        ("a", {"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ("a", {"temperature": -1}, ValueError, "temperature must be 0 or more"),
        ("a", {"temperature": np.nan}, ValueError, "temperature must be 0 or more"),
        ("a", {"top_p": 90}, ValueError, "top_p must be from 0 to 1"),
        ("a", {"top_k": 0.5}, TypeError, "top_k must be an integer"),
        ("a", {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
    ],
)
def test_a_bad_request(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)


def test_stream_and_logits_check_their_arguments_at_once(model):
    with pytest.raises(TypeError, match="stream takes one prompt"):
        model.stream(["a", "b"])
    with pytest.raises(ValueError, match="257 tokens, but the model's context is 256"):
        model.logits(np.ones((1, 257), int))
    with pytest.raises(ValueError, match="rows differ in length"):
        model.logits([[1], [1, 2]])


def test_nan_is_an_error_and_not_a_token(tmp_path):
    tensors = tensors_of("mistral")
    tensors["lm_head.weight"][40, 0] = np.nan
    with pytest.raises(ValueError, match="logits are NaN or infinite"):
        jaxq.lm.load(copy_model(tmp_path, tensors=tensors), None, "float32").generate("a")


def test_on_cuda_a_layer_of_a_step_is_five_launches(monkeypatch):
    """Lowering runs no kernel, so it can be tested with a build that has none for CUDA."""
    monkeypatch.setattr(native, "usable", lambda platform: True)
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "cuda_device", lambda: (90, 132, 227 * 1024, True))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    config = parse_config(float_model("mistral")._fields | sizes)
    params = {slot.name: jax.ShapeDtypeStruct(slot.shape, "bfloat16") for slot in slots(config)}
    ids = jax.ShapeDtypeStruct((1, 1), "int32")
    packed = jaxq.pack(functools.partial(forward, config), params, ids)
    setup, sampler = programs.Setup(config, None), Sampler()
    arrays = programs.Arrays(*by_role(config, packed), [config.ropes[0].tables(8)])
    caches = [jaxq.KVCache.empty(1, 8, 2, 64)]
    rows = new_rows(sampler, 48, [()], 0)
    traced = programs.steps.trace(
        8, setup, programs.Flat(*jax.tree.flatten(arrays)), sampler, np.int32([1]), rows, caches
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = collections.Counter(re.findall(r"custom_call @jaxq_(\w+)_v", text))
    assert calls == {"fused_matmul": 5, "cached_attention": 1}  # One more is the head.
    assert "rsqrt" not in text
