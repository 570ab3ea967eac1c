"""The Llama example, on a tiny random model against NumPy in double precision, and on a real one."""

import os
import runpy

import numpy as np
import pytest

from rutile_benchmarks.peers import references
from tests.support import ROOT, dev, finish, heavy, start_python

EXAMPLE = ROOT / "examples/llama"
WIDTH, HIDDEN, WORDS, HEADS, KV_HEADS, SIZE = 96, 160, 501, 4, 2, 24
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
}
HEAVY = os.environ.get("RUTILE_TEST_HEAVY")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLE / "llama.py")


@pytest.fixture(scope="module")
def weights():
    """Each 32 numbers of a matrix are multiples of 1/32 that reach 7/32, so int4 holds them exactly."""
    shapes = {"model.embed_tokens": (WORDS, WIDTH), "lm_head": (WORDS, WIDTH), "model.norm": (WIDTH,)}
    rows = {"self_attn.k": KV_HEADS * SIZE, "self_attn.v": KV_HEADS * SIZE, "mlp.gate": HIDDEN, "mlp.up": HIDDEN}
    for layer in (f"model.layers.{n}" for n in range(CONFIG["num_hidden_layers"])):
        shapes |= {
            f"{layer}.{name}_proj": (rows.get(name, WIDTH), WIDTH) for name in (*rows, "self_attn.q", "self_attn.o")
        }
        shapes |= {f"{layer}.mlp.down_proj": (WIDTH, HIDDEN)}
        shapes |= {f"{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    random, found = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        numbers = random.integers(-7, 8, shape)
        numbers[..., ::32] = random.choice([-7, 7], numbers[..., ::32].shape)
        found[f"{name}.weight"] = numbers / 32 + (len(shape) == 1)
    return found


def reference_logits(weights, text):
    def norm(x, name):
        return references.rms_norm(x, weights[f"{name}.weight"], CONFIG["rms_norm_eps"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    angles = np.outer(np.arange(len(text)), 10000.0 ** -(np.arange(0, SIZE, 2) / SIZE))
    x = weights["model.embed_tokens.weight"][text]
    for layer in (f"model.layers.{n}" for n in range(CONFIG["num_hidden_layers"])):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{n}_proj").reshape(1, len(x), -1, SIZE).swapaxes(1, 2) for n in "qkv")
        q, k = (references.rotary(each, np.cos(angles), np.sin(angles)) for each in (q, k))
        mixed = references.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(len(x), -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(y, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "int4"),
    [
        ([27], False),
        ([40, 1, 15], False),
        pytest.param([27], True, marks=heavy),
    ],
)
def test_logits_and_greedy_text(example, weights, lengths, int4):
    """Every sequence goes on into a new page."""
    model = example["Llama"](CONFIG, lambda *names: dev(np.concatenate([weights[n] for n in names]), "f4"), int4)
    random, count = np.random.default_rng(1), 20
    prompts = [random.integers(WORDS, size=length).tolist() for length in lengths]
    answers = np.transpose(list(model.generate(prompts, count))).tolist()
    batch = example["Batch"](model, prompts, count)
    logits = np.stack([batch.read_prompts().numpy(), *(batch.step().numpy() for _ in range(count - 1))], 1)
    for prompt, answer, found in zip(prompts, answers, logits, strict=True):
        expected = reference_logits(weights, prompt + answer[:-1])[-count:]
        assert answer == expected.argmax(1).tolist()
        assert len(set(answer)) > 5
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_frequencies_of_llama_3(example):
    """A short wave is kept, a long one is stretched by the factor, and those between are blended."""
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = {"rope_theta": 1e4, "rope_scaling": {**rope, "original_max_position_embeddings": 400 * np.pi}}
    np.testing.assert_allclose(example["frequencies"](config, 8), [1, 0.1, 0.01 * (2 / 3 / 8 + 1 / 3), 0.001 / 8])


def test_other_models_are_refused(example):
    with pytest.raises(ValueError, match="of the type `llama`"):
        example["Llama"]({**CONFIG, "attention_bias": True}, None)


@pytest.mark.needs_rust
@pytest.mark.skipif(not HEAVY, reason="it downloads a model")
def test_the_real_model_answers_as_in_transformers():
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def answer(prompt):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        text = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(text[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    answers = {prompt: answer(prompt) for prompt in ("What is the capital of France?", "Why do kernels on a GPU race?")}
    for prompts in (list(answers)[:1], list(answers)):
        done = finish(start_python("generate.py", *prompts, "--tokens", 12, cwd=EXAMPLE))
        assert done.stdout == "\n\n".join(map(answers.get, prompts)) + "\n", done.stderr
