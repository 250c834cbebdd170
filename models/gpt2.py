"""GPT-2, a token at a time, with its attention cache. Needs the llm extra."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.models import Named

NAME = "distilbert/distilgpt2"


def load(name: str = NAME) -> Named:
    """The weights of a model on the Hugging Face hub, or in a folder."""
    from safetensors.numpy import load_file

    config = json.loads(_file(name, "config.json").read_bytes())
    arrays = load_file(_file(name, "model.safetensors"))
    weights = {n.removeprefix("transformer."): x for n, x in arrays.items()}
    used = {n: jnp.asarray(x) for n, x in weights.items() if not n.endswith(".attn.bias")}
    return used | {"heads": config["n_head"], "start": config["bos_token_id"]}


def tokenizer(name: str = NAME) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(_file(name, "tokenizer.json"))).compile()


def blank_cache(weights: Named, capacity: int) -> list[Array]:
    """For each layer, the key and the value of each place."""
    layers = sum(name.endswith("ln_1.weight") for name in weights)
    return [jnp.zeros((capacity, 2, weights["wte.weight"].shape[1]))] * layers


def read(weights: Named, cache: list[Array], place: Any, token: Any) -> tuple[Any, Array]:
    """The cache with `token` at `place`, and the vector from which the next is predicted."""

    def dense(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normed(name: str, x: Array) -> Array:
        standard = (x - x.mean()) * jax.lax.rsqrt(x.var() + 1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, later = weights["wte.weight"][token] + weights["wpe.weight"][place], []
    for number, kept in enumerate(cache):
        layer = f"h.{number}"
        parts = dense(f"{layer}.attn.c_attn", normed(f"{layer}.ln_1", x)).reshape(3, -1)
        later.append(kept := kept.at[place].set(parts[1:]))
        query = parts[0].reshape(weights["heads"], -1)
        keys, values = (kept[:, part].reshape(-1, *query.shape) for part in range(2))
        scores = (keys * query).sum(-1) / query.shape[1] ** 0.5
        shares = jax.nn.softmax(scores, 0, where=jnp.arange(len(kept))[:, None] <= place)
        x += dense(f"{layer}.attn.c_proj", (shares[..., None] * values).sum(0).ravel())
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", normed(f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return later, normed("ln_f", x)


def logits(weights: Named, vector: Array) -> Array:
    return weights["wte.weight"] @ vector


def _file(name: str, file: str) -> Path:
    if Path(name).is_dir():
        return Path(name, file)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))
