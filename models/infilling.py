"""A language model fills the blanks in a prompt, with its attention cache in the particle.

A row is one `token` of the prompt's fixed text. Inputs: `blank`, true if a blank comes before it.
Params: `weights`, from `gpt2.load`, and `capacity`, the most tokens in a completion.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax

import smcgpu
from smcgpu.models import Named, gpt2


def rows(prompt: str, tokenizer: Any) -> tuple[Named, Named]:
    """The data and the inputs for a prompt whose blanks are "___"."""
    pieces = [tokenizer.encode(piece.rstrip(" ")).ids for piece in prompt.split("___")]
    if not all(map(len, pieces[1:])):
        raise smcgpu.ModelError("Each blank needs some text after it.")
    blank = [bool(number and not at) for number, ids in enumerate(pieces) for at in range(len(ids))]
    return {"token": np.array([token for ids in pieces for token in ids])}, {
        "blank": np.array(blank)
    }


def completions(result: smcgpu.FilterResult, tokenizer: Any) -> list[str]:
    """One for each particle, weighted by `result.log_weights`."""
    text = result.particles["text"]
    pairs = zip(np.asarray(text.items), np.asarray(text.used), strict=True)
    return [tokenizer.decode(tokens[used].tolist()) for tokens, used in pairs]


def init(params: Named) -> Named:
    weights, capacity = params["weights"], params["capacity"]
    cache, vector = gpt2.read(weights, gpt2.blank_cache(weights, capacity + 1), 0, weights["start"])
    return {"text": smcgpu.Slots.empty("text", capacity, 0), "cache": cache, "vector": vector}


def step(params: Named, state: Named, inputs: Named) -> Named:
    def extended(name: str, state: Named) -> Named:
        chances = dist.Categorical(logits=gpt2.logits(params["weights"], state["vector"]))
        token = numpyro.sample(name, chances)
        text = state["text"].add(token)
        cache, vector = gpt2.read(params["weights"], state["cache"], text.count, token)
        return {"text": text, "cache": cache, "vector": vector}

    length = jnp.where(inputs["blank"], 1 + numpyro.sample("more", dist.Geometric(0.5)), 0)
    return extended("token", lax.fori_loop(0, length, lambda _, now: extended("fill", now), state))


model = smcgpu.Model(init, step)
