"""Continues a text with GPT-2."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from gpt2 import GPT2
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"])
    options = parser.parse_args()

    def file(name: str) -> str:
        folder = Path(options.model)
        return str(folder / name) if folder.is_dir() else hf_hub_download(options.model, name)

    config, tokenizer = json.loads(Path(file("config.json")).read_text()), Tokenizer.from_file(file("tokenizer.json"))
    model = GPT2(config, load_file(file("model.safetensors")), options.dtype)
    prompt, end = tokenizer.encode(options.prompt).ids, config["eos_token_id"]
    try:
        tokens = [*model.generate(prompt or [end], options.tokens), end]
    except ValueError as error:
        parser.error(str(error))
    print(tokenizer.decode(prompt + tokens[: tokens.index(end)]))


if __name__ == "__main__":
    main()
