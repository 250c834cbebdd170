"""Counter-based random numbers, written as array code so that they fuse into the model's loop.

A draw is a hash of where it is made: key, row, site, particle and element. No key is split per
particle, and splitting a run into pieces changes no draw.

    counter = Counter.from_key(key).fold(row).fork("level")
    noise = jax.vmap(lambda particle: normal(counter.at(particle)))(jnp.arange(1000))
"""

import hashlib
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .numerics import Shape, as_real, plain_log, polynomial, real_type
from .staging import isolate, stage

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


@jax.jit
def threefry(key0: Array, key1: Array, word0: Array, word1: Array) -> tuple[Array, Array]:
    """Threefry-2x32-13 (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3")."""
    schedule = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    word0, word1 = word0 + key0, word1 + key1
    for done in range(1, _ROUNDS + 1):
        bits = _ROTATIONS[(done - 1) % 8]
        word0 = word0 + word1
        word1 = word0 ^ ((word1 << bits) | (word1 >> (32 - bits)))
        if done % 4 == 0:
            turn = done // 4
            word0 = word0 + schedule[turn % 3]
            word1 = word1 + (schedule[(turn + 1) % 3] + np.uint32(turn))
    return word0, word1


class Counter(NamedTuple):
    """An address in the space of random numbers. Equal addresses give equal draws."""

    key0: Array
    key1: Array
    particle: Array

    @staticmethod
    def from_key(key: Array) -> "Counter":
        """From a JAX key, or from its words."""
        words = key if key.dtype == np.uint32 else jax.random.key_data(key)
        key0, key1 = threefry(words[0], words[1], words[-2], words[-1])
        return Counter(key0, key1, jnp.uint32(0))

    def fold(self, index: ArrayLike) -> "Counter":
        """The independent stream of one row, attempt or other number known at run time."""
        word = jnp.asarray(index).astype(np.uint32)
        # Left in a vectorised loop, a chain of scalar hashes takes LLVM exponential time.
        key0, key1 = map(isolate, threefry(self.key0, self.key1, word, _KEY_PARITY))
        return Counter(key0, key1, self.particle)

    def fork(self, label: str) -> "Counter":
        """The independent stream of one name. It costs no hash at run time."""
        salt = np.frombuffer(hashlib.blake2s(label.encode(), digest_size=8).digest(), "<u4")
        key0, key1 = self.key0 * _GOLDEN_RATIO + salt[0], self.key1 * _GOLDEN_RATIO + salt[1]
        return Counter(key0, key1, self.particle)

    def at(self, particle: ArrayLike) -> "Counter":
        """The same stream as one particle sees it."""
        return self._replace(particle=jnp.asarray(particle).astype(np.uint32))

    def words(self, shape: Shape = ()) -> tuple[Array, Array]:
        """Two arrays of 32 random bits."""
        element = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        return threefry(self.key0, self.key1, self.particle, element)

    def jax_key(self) -> Array:
        """A key for code that draws through `jax.random`."""
        return jax.random.wrap_key_data(jnp.stack(self.words()), impl="threefry2x32")


def unit_interval(word: Array) -> Array:
    """Map 32 bits into (0, 1], keeping all of them near zero."""
    return (as_real(word) + 0.5) * 2.0**-32


def index_below(word: Array, count: int) -> Array:
    """The top half of `word * count`. Before JAX 0.12, `lax.mulhi` fails on many devices."""
    high, low = np.uint32(count >> 16), np.uint32(count & 0xFFFF)
    first = (word >> 16) * low + ((word & 0xFFFF) * low >> 16)
    second = (word & 0xFFFF) * high + (first & 0xFFFF)
    return (word >> 16) * high + (first >> 16) + (second >> 16)


def uniform(counter: Counter, shape: Shape = ()) -> Array:
    """Uniform on (0, 1), with 64 bits near zero so that rare events keep their probability."""
    high, low = counter.words(shape)
    value = (as_real(high) + unit_interval(low)) * 2.0**-32
    # Each of a hash's operations is cheap, so XLA would repeat them all for every reader.
    return stage(jnp.minimum(value, 1 - np.finfo(real_type()).epsneg))


def exponential(counter: Counter, shape: Shape = ()) -> Array:
    return -plain_log(uniform(counter, shape))


def normal(counter: Counter, shape: Shape = ()) -> Array:
    """Standard normal, by the Box-Muller transform. Its tails reach 6.7."""
    first, second = counter.words(shape)
    radius = jnp.sqrt(-2 * plain_log(unit_interval(first)))
    angle = as_real(lax.bitcast_convert_type(second, np.int32)) * (math.pi * 2.0**-32)
    return radius * _sine(angle)


def _sine(angle: Array) -> Array:
    # Within a quarter turn no range reduction is needed, which is most of the cost of `jnp.sin`.
    terms = 6 if angle.dtype == np.float32 else 11
    taylor = [(-1) ** i / math.factorial(2 * i + 1) for i in range(terms)]
    return angle * polynomial(angle * angle, taylor)
