"""Values that are affine in standard normal noise terms, and what is known of those terms."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler.blocks import Arrangement, Cluster, arrange
from smcgpu.compiler.graph import Operation
from smcgpu.kernels import gaussian
from smcgpu.kernels.compression import compress
from smcgpu.kernels.gaussian import Gains, Root, combined, inner, product
from smcgpu.kernels.matrices import SMALL, matvec, solve_lower, take_static
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.staging import stage


class Affine(NamedTuple):
    """`offset` plus each noise term of an element's block times its coefficient."""

    offset: Array
    leading: Array  # the coefficients of the first terms, terms first; later terms' are zero
    belief: "Belief"
    blocks: np.ndarray  # flat
    random: np.ndarray  # flat; the other elements' coefficients mean nothing

    @property
    def coefficients(self) -> Array:
        return gaussian.padded(self.leading, self.belief.terms)

    def mean(self) -> Array:
        belief = self.belief
        if belief.shift is None:
            return self.offset
        count = sum(len(innovations) for _, innovations in belief.moves)
        few = 2 * count <= belief.terms <= SMALL or (belief.drawn and count <= belief.terms)
        if not few:
            return self.at(belief.shift)
        # Particles often share the slopes, and then each sums a few moves instead of every term.
        directions, innovations = map(jnp.concatenate, zip(*belief.moves, strict=True))
        slopes = jax.vmap(functools.partial(self._summed, self.coefficients))(directions)
        return self.offset + self._summed(slopes, innovations)

    def at(self, noise: Array) -> Array:
        """The value, were the noise terms (terms, blocks) these."""
        return self.offset + self._summed(self.coefficients, noise)

    def loadings(self) -> Array:
        """Its coefficients over independent standard normals, given all that is known."""
        coefficients, root = self.coefficients, self.belief.root
        if root is None:
            return coefficients
        rows = coefficients.reshape(len(coefficients), -1)
        if self.belief.cluster.count == 1:
            found = gaussian.lone_block_apart(gaussian.loaded)(rows.T[..., None], root)[..., 0].T
        else:  # each element is a block of one row
            own = jax.tree.map(lambda x: take_static(x, self.blocks), root)
            found = gaussian.loaded(rows[None], own)[0]
        return found.reshape(len(found), *self.offset.shape)

    def variance(self) -> Array:
        loadings = self.loadings()
        return inner(loadings, loadings)

    def settled(self, random: np.ndarray) -> "Affine":
        """With the elements outside `random`, which have been drawn, as plain numbers."""
        if np.array_equal(random, self.random):
            return self
        mask = random.reshape(self.offset.shape)
        offset = jnp.where(mask, self.offset, self.mean())
        coefficients = jnp.where(mask, self.coefficients, 0.0)
        return self._replace(offset=offset, leading=coefficients, random=random)

    def _summed(self, slopes: Array, amounts: Array) -> Array:
        """Of `slopes` (count, *shape), each times its block's of `amounts` (count, blocks)."""
        if self.belief.cluster.count == 1 and len(amounts) > SMALL:
            return product(amounts.T, slopes.reshape(len(amounts), -1)).reshape(self.offset.shape)
        return inner(slopes, take_static(amounts, self.blocks.reshape(self.offset.shape)))


class Reading(NamedTuple):
    """The result of conditioning, laid out as (rank within the block, block)."""

    values: Array
    innovations: Array  # in sds
    gains: Gains
    contradicted: Array


class Prediction(NamedTuple):
    """Elements about to be drawn, laid out as a `Reading`. Each is given those before it."""

    means: Array
    lower: Array  # (rank, rank, block): how each one's innovation moves itself and the later ones
    gains: Gains

    def values(self, innovations: Array) -> Array:
        innovations = jnp.where(self.gains.informative, innovations, 0.0)
        return self.means + combined(self.lower.swapaxes(0, 1), innovations)

    def innovations(self, values: Array) -> Array:
        found = solve_lower(jnp.moveaxis(self.lower, -1, 0), (values - self.means).T).T
        return jnp.where(self.gains.informative, found, 0.0)


class Deviation(NamedTuple):
    """A cluster's carried elements given all rows, less their means given the rows so far.

    Leaving those means out keeps their rounding from swamping a small conditional variance.
    """

    mean: Array  # (rank within the block, block)
    draw: Array
    factor: Array  # of the covariance, terms first


class Belief:
    """The noise terms of one cluster. Until first conditioned they are standard normal."""

    def __init__(self, cluster: Cluster, terms: int) -> None:
        self.cluster, self.terms = cluster, terms
        self.shift: Array | None = None
        self.root: Root = None
        self.drawn = False  # whether `shift` is sure to differ between particles
        self.moves: list[tuple[Array, Array]] = []  # directions and innovations that sum to `shift`
        self.carried_term_count = 0  # the leading terms, which come from earlier rows
        self._noise_variances: list[Array] = []  # of each observation, given the previous state
        self._has_exact_observation: Array | bool = False  # for each block

    def value(
        self, member: Hashable, offset: Array, coefficients: Array, random: np.ndarray
    ) -> Affine:
        return Affine(offset, coefficients, self, self.cluster.blocks[member], random)

    def opened(self, means: dict[int, Array], factor: Array) -> dict[int, Affine]:
        """The carried arrays, from their means and their blocks' square-root covariances."""
        state, carried = self.cluster.state, self.cluster.carried
        place = np.zeros(sum(map(len, carried.values())), int)
        place[state.elements[state.real]] = np.flatnonzero(state.real)
        self.carried_term_count = len(factor)
        rows = factor.reshape(len(factor), -1)
        places = np.split(place, np.cumsum(list(map(len, carried.values()))))
        found = {}
        for (number, mask), at in zip(carried.items(), places, strict=False):
            shape = means[number].shape
            coefficients = take_static(rows, at.reshape(shape))
            coefficients = (
                coefficients if mask.all() else jnp.where(mask.reshape(shape), coefficients, 0.0)
            )
            found[number] = self.value(number, means[number], coefficients, mask)
        return found

    def closed(self, values: Sequence[Affine | Array]) -> Array:
        """The square-root covariance of the carried arrays' new values. Dead terms vanish here."""
        return compress(self._rows(values), self.root)

    def revise(self, values: Sequence[Affine | Array], later: Deviation, standard: Array) -> Array:
        """Take in what later rows say of the carried arrays' new values. Give a draw of the terms.

        It is consistent with `later.draw`, and the rest of it is made from `standard` normals.
        """
        changes = [later.mean[None], later.draw[None], later.factor]
        is_mixed = self.cluster.state.real.sum(0) > 1
        may_be_singular = jnp.asarray(is_mixed | self.drawn) | self._has_exact_observation
        (mean, draw, factor), rest = gaussian.revised(
            self.root, self._rows(values), changes, may_be_singular
        )
        draw = self._shift() + draw[0] + gaussian.moved(rest, standard)
        self._move(mean, jnp.ones((1, self.cluster.count)), mean[0])
        self.root = jnp.concatenate([rest, factor.swapaxes(0, 1)], axis=1)
        return draw

    def deviation(self, factor: Array, draw: Array) -> Deviation:
        """Of the carried arrays that were opened with `factor`, given a draw of the terms."""
        mean, draw = (combined(factor, x[: len(factor)]) for x in (self._shift(), draw))
        rows = gaussian.padded(factor, self.terms).swapaxes(0, 1)
        return Deviation(mean, draw, compress(rows, self.root))

    def _rows(self, values: Sequence[Affine | Array]) -> Array:
        flat = [
            (
                x.coefficients if isinstance(x, Affine) else jnp.zeros((self.terms, *x.shape))
            ).reshape(self.terms, -1)
            for x in values
        ]
        return _forms(jnp.concatenate(flat, axis=1), self.cluster.state)

    def noise(self, terms: np.ndarray, scale: Array, vector: bool) -> Array:
        """The coefficients of a site's own terms, given its sd or, for vectors, a matrix factor."""
        ones = jnp.asarray(
            np.arange(self.terms).reshape(-1, *[1] * terms.ndim) == terms, real_type()
        )
        return matvec(scale, ones) if vector else scale * ones

    def condition(
        self, form: Affine, values: Array, noise: Array, seen: Array, noisy: Array
    ) -> Reading:
        """Learn that `form` plus an error of sd `noise` equals `values`, where `seen`."""
        order = arrange(form.blocks, np.ones(len(form.blocks), bool), self.cluster.count)
        values, means, noise, seen, noisy = (
            take_static(jnp.broadcast_to(x, form.offset.shape).ravel(), order.elements)
            for x in (values, form.mean(), noise, seen, noisy)
        )
        seen &= order.real
        forms = jnp.where(seen[:, None], _forms(form.coefficients, order), 0.0)
        self.root, gains = gaussian.narrow(
            self.root, forms, jnp.where(seen, noise, 0.0), seen, noisy
        )
        self._has_exact_observation |= (seen & ~noisy).any(0)
        self._noise_variances.append(self._compute_noise_variance(forms, noise))
        moved, innovations = gaussian.absorb(gains, forms, jnp.where(seen, values - means, 0.0))
        self._move(gains.directions, innovations, moved)
        rounding = 64 * np.finfo(real_type()).eps * (abs(values) + abs(forms).sum(1))
        return Reading(
            values, innovations, gains, seen & ~gains.informative & (abs(innovations) > rounding)
        )

    def is_ill_conditioned(self, reading: Reading, *, smoothing: bool) -> Array:
        """Return where the latest `reading` shows a state too diffuse for the floating-point type.

        A block's factor is rounded relative to its largest sds, and that error remains after the
        observations have reduced them to the scale of the noise. A single element is exempt, since
        its factor is only rescaled.
        """
        if self.cluster.carried:
            is_mixed = self.cluster.state.real.sum(0) > 1
        else:
            is_mixed = np.array(self.terms > 1 and sum(map(len, self._noise_variances)) > 1)
        if not is_mixed.any():
            return jnp.array(False)
        _, sds, informative = reading.gains
        variance = self._noise_variances[-1]
        exceeds_limit = (sds / _compute_max_sd_ratio(sds.dtype, smoothing)) ** 2 > variance
        return informative & is_mixed.reshape(1, -1) & (variance > 0) & exceeds_limit

    def _compute_noise_variance(self, forms: Array, noise: Array) -> Array:
        """Return each observation's variance from its own noise and this row's state noise."""
        if not 0 < self.carried_term_count < self.terms:
            return noise**2
        new_terms = forms[:, self.carried_term_count :].swapaxes(0, 1)
        return noise**2 + inner(new_terms, new_terms)

    def draw(
        self, form: Affine, mask: np.ndarray, innovations: Callable[[Prediction], Array]
    ) -> None:
        """Fix elements of `form`, at an innovation for each, in sds."""
        order = arrange(form.blocks, mask, self.cluster.count)
        never = np.zeros(order.real.shape, bool)
        forms = _forms(form.coefficients, order)
        self.root, gains = gaussian.narrow(
            self.root, forms, *map(jnp.asarray, (never.astype(real_type()), order.real, never))
        )
        means = take_static(form.mean().ravel(), order.elements)
        drawn = stage(innovations(Prediction(means, gaussian.triangle(gains, forms), gains)))
        self._move(gains.directions, drawn, combined(gains.directions, drawn))
        self.drawn = True

    def sample(self, standard: Array) -> Array:
        """Noise terms from standard normal ones, without changing the belief."""
        moved = gaussian.moved(self.root, standard)
        return moved if self.shift is None else self.shift + moved

    def _move(self, directions: Array, innovations: Array, total: Array) -> None:
        self.moves.append((directions, innovations))
        self.shift = total if self.shift is None else self.shift + total

    def _shift(self) -> Array:
        return jnp.zeros((self.terms, self.cluster.count)) if self.shift is None else self.shift


def apply_linear(
    operation: Operation, operands: Sequence[Affine | Array]
) -> list[tuple[Array, Array]]:
    """The offset and coefficients of each output of an operation that is affine in its operands."""
    symbolic = {i: x for i, x in enumerate(operands) if isinstance(x, Affine)}

    def at(*offsets: Array) -> list[Array]:
        replaced = dict(zip(symbolic, offsets, strict=True))
        return list(operation.apply(*(replaced.get(i, x) for i, x in enumerate(operands))))

    offsets = [x.offset for x in symbolic.values()]
    along = jax.vmap(lambda *slopes: jax.jvp(at, offsets, list(slopes)), out_axes=(None, 0))
    terms = max(len(x.leading) for x in symbolic.values())
    return list(
        zip(*along(*(gaussian.padded(x.leading, terms) for x in symbolic.values())), strict=True)
    )


def _compute_max_sd_ratio(dtype: np.dtype, smoothing: bool) -> float:
    """Return the largest ratio of an innovation's sd to one row's noise sd that `dtype` supports.

    Measured on structural models, in units of their sds, a filter's errors are about
    10 * eps * ratio. A smoother's grow with eps**2 * ratio**3 too, and jump where
    `gaussian.revised` takes the noise for rounding, from a ratio of 1 / (512 * eps).
    """
    eps = float(np.finfo(dtype).eps)
    return min(2**-11 / eps, eps ** (-2 / 3)) if smoothing else 2**-8 / eps


def _forms(coefficients: Array, order: Arrangement) -> Array:
    """(rank within the block, terms, blocks)."""
    forms = take_static(coefficients.reshape(len(coefficients), -1), order.elements).swapaxes(0, 1)
    return forms if order.real.all() else jnp.where(order.real[:, None], forms, 0.0)
