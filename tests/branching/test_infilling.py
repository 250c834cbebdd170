import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smcgpu
from smcgpu.models import gpt2, infilling
from tests.support import KEY, assert_evidence, replicates


def logits_after_each(weights, tokens):
    def one(cache, each):
        cache, vector = gpt2.read(weights, cache, *each)
        return cache, gpt2.logits(weights, vector)

    blank = gpt2.blank_cache(weights, len(tokens))
    return jax.lax.scan(one, blank, (jnp.arange(len(tokens)), tokens))[1]


def test_the_evidence_is_the_sum_over_all_fillings():
    rng, shapes = np.random.default_rng(0), {"wte.weight": (2, 4), "wpe.weight": (32, 4)}
    layers = {
        "attn.c_attn": (4, 12),
        "attn.c_proj": (4, 4),
        "mlp.c_fc": (4, 8),
        "mlp.c_proj": (8, 4),
    }
    for name, shape in {
        f"h.0.{n}": s for n, s in (layers | {"ln_1": (4,), "ln_2": (4,)}).items()
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    shapes |= {"ln_f.weight": (4,), "ln_f.bias": (4,)}
    weights = {n: jnp.asarray(rng.normal(0, 0.8, s), float) for n, s in shapes.items()}
    weights |= {"heads": 2, "start": 0}

    # Every filling of up to 14 tokens is the start of one of these, and longer ones weigh 2**-14.
    texts = np.array([(0, 1, *rest) for rest in itertools.product(range(2), repeat=15)])
    logs = jax.nn.log_softmax(
        jax.vmap(lambda text: logits_after_each(weights, text))(texts[:, :-1])
    )
    chances = np.exp(np.take_along_axis(np.asarray(logs, float), texts[:, 1:, None], 2)[..., 0])
    total = sum(0.5**n * chances.prod(1) @ (texts[:, n + 2] == 1) for n in range(1, 15))

    params, inputs = {"weights": weights, "capacity": 31}, {"blank": [False, True]}
    runs = replicates(
        infilling.model, {"token": [1, 1]}, params, inputs=inputs, particles=500, runs=20
    )
    assert_evidence(runs.log_evidence, np.log(total), given_to=1e-3)


@pytest.fixture(scope="module")
def distilgpt2():
    hub = pytest.importorskip("huggingface_hub", reason="it needs the llm extra")
    try:
        return gpt2.load(), gpt2.tokenizer()
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


def test_distilgpt2_gives_the_reference_logits_and_keeps_the_fixed_text(distilgpt2):
    weights, tokenizer = distilgpt2
    tokens = jnp.array([weights["start"], *tokenizer.encode("The river rose in the night").ids])
    with jax.default_matmul_precision("highest"):
        arrays = {name: x for name, x in weights.items() if name != "heads"}
        found = jax.jit(lambda w: logits_after_each(w | {"heads": weights["heads"]}, tokens))(
            arrays
        )
    reference = [  # of four tokens after the first, the fourth and the last, by transformers 5.27
        [-32.8782, -29.9769, -29.4883, -32.0607],
        [-79.2440, -76.2918, -74.8881, -81.3800],
        [-75.2551, -73.4288, -69.6867, -75.9917],
    ]
    np.testing.assert_allclose(
        np.asarray(found)[[0, 3, 6]][:, [0, 262, 13, -1]], reference, atol=1e-3
    )
    assert found.argmax(1).tolist() == [383, 717, 318, 284, 262, 3329, 11]

    data, inputs = infilling.rows("The river rose in the ___, and ___.", tokenizer)
    params = {"weights": weights, "capacity": 36}
    result = smcgpu.filter(KEY, infilling.model, data, params, inputs=inputs, particles=8)
    for text in infilling.completions(result, tokenizer):
        assert re.fullmatch(r"The river rose in the.+, and.+\.", text, re.DOTALL)
