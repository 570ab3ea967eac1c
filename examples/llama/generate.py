"""Answers one or more prompts with a Llama model. The first answer is printed as it is made."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy the dtype `bfloat16`.
import numpy as np
from huggingface_hub import snapshot_download
from llama import Llama
from safetensors.numpy import load_file
from transformers import AutoTokenizer

import rutile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=100, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--int4", action="store_true", help="quantise the matrices")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    config, tokenizer = json.loads((folder / "config.json").read_text()), AutoTokenizer.from_pretrained(folder)
    weights = {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}

    def load(*names: str) -> rutile.DeviceArray:
        return rutile.to_device(np.concatenate([weights.pop(name) for name in names]).astype(options.dtype))

    def encode(prompt: str) -> list[int]:
        if not tokenizer.chat_template:
            return tokenizer.encode(prompt)
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    model, prompts = Llama(config, load, options.int4), [encode(prompt) for prompt in options.prompts]
    ends = {tokenizer.eos_token_id, *np.ravel(config.get("eos_token_id", [])).tolist()}
    answers, unfinished, shown = [[] for _ in prompts], set(range(len(prompts))), ""
    for tokens in model.generate(prompts, options.tokens, options.temperature):
        unfinished = {number for number in unfinished if tokens[number] not in ends}
        for number in unfinished:
            answers[number].append(tokens[number])
        text = tokenizer.decode(answers[0]).rstrip("\ufffd")  # A character may take several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
        if not unfinished:
            break
    print("", *map(tokenizer.decode, answers[1:]), sep="\n\n")


if __name__ == "__main__":
    main()
