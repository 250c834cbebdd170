"""Square-root Gaussian updates, for many independent blocks at once.

A block's noise terms have mean `shift` and covariance `root @ root.T`. Blocks lie along the last
axis of every array, which `lone_block_apart` drops if there is just one. Covariances are updated
apart from means, so that a covariance that does not depend on a particle is seen not to.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .matrices import SMALL
from .staging import stage

_UNROLLED_FORMS = 4
_LONG = 64
_Result = TypeVar("_Result")


class Gains(NamedTuple):
    """For each form in turn, given those before it."""

    directions: Array  # (forms, terms, blocks): the shift for an innovation of one sd
    sds: Array  # (forms, blocks), and 1 where not informative
    informative: Array  # false where the form is absent or already determined


class Reflected(NamedTuple):
    """The root `I - images.T @ mirrors`, with `column` in place of its first column.

    While a large block has had few reflections, listing them is less work than applying them.
    """

    column: Array  # (terms, blocks)
    images: Array  # (reflections, terms, blocks)
    mirrors: Array


Root: TypeAlias = Array | Reflected | None  # None is the identity


def lone_block_apart(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Run a single block without the blocks' axis: XLA does not vectorise around an axis of 1."""

    @functools.wraps(function)
    def call(*arguments: Any) -> _Result:
        if any(x.shape[-1] != 1 for x in jax.tree.leaves(arguments)):
            return function(*arguments)
        found = function(*jax.tree.map(lambda x: x[..., 0], arguments))
        return jax.tree.map(lambda x: x[..., None], found)

    return call


def product(left: Array, right: Array) -> Array:
    """(i, k, blocks) by (k, j, blocks), or two plain matrices."""
    if len(right) <= SMALL and (right.ndim > 2 or right.size <= 2 * SMALL**2):
        return functools.reduce(jnp.add, [left[:, k, None] * right[k] for k in range(len(right))])
    if right.ndim > 2:
        return jnp.einsum("ikb,kjb->ijb", left, right, precision=lax.Precision.HIGHEST)
    # A CPU's default is exact already, and asking for more makes it take a slower kernel.
    exact = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    plain = functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(left, right, cpu=plain, default=exact)


def inner(left: Array, right: Array) -> Array:
    """Sum `left * right` over the first axis."""
    if left.ndim == right.ndim == 1 and len(left) > _LONG:  # under `vmap`, a sum is much slower
        return product(left[None], right[:, None])[0, 0]
    terms = left * right
    return terms.sum(0) if len(terms) > SMALL else functools.reduce(jnp.add, list(terms))


def combined(vectors: Array, amounts: Array) -> Array:
    """The sum of `vectors` (count, size, blocks), each times its amount (count, blocks)."""
    if len(vectors) > SMALL and vectors.shape[-1] == 1:
        return product(amounts.T, vectors[..., 0]).T
    return inner(vectors, amounts[:, None])


def padded(coefficients: Array, terms: int) -> Array:
    """With zeros appended along the first axis, up to `terms`."""
    others = [(0, 0)] * (coefficients.ndim - 1)
    return jnp.pad(coefficients, [(0, terms - len(coefficients)), *others])


def loaded(rows: Array, root: Root) -> Array:
    """`rows @ root`: the rows' coefficients over independent standard normals."""
    if not isinstance(root, Reflected):
        return rows if root is None else product(rows, root)
    if len(rows) == 1:  # XLA's product of a vector and a transposed matrix is slow
        along, leading = moved(root.images, rows[0])[None], inner(rows[0], root.column)
    else:
        rows = stage(rows)
        along = product(rows, root.images.swapaxes(0, 1))
        leading = product(rows, root.column[:, None])
    first = _first(root.column)
    return (rows - product(along, root.mirrors)) * (1 - first) + leading * first


def moved(root: Root, standard: Array) -> Array:
    """`root @ standard`: how far the noise terms are from their mean."""
    if not isinstance(root, Reflected):
        return standard if root is None else product(root, standard[:, None])[:, 0]
    others = standard * (1 - _first(standard))
    reflected = others - product(moved(root.mirrors, others)[None], root.images)[0]
    return reflected + root.column * standard[0]


def _narrow(
    root: Root, forms: Array, noise: Array, active: Array, noisy: Array, floors: Array | None = None
) -> tuple[Root, Gains]:
    """Condition `root` on linear forms, each read with an error of sd `noise`.

    A form that is not `noisy`, and whose variance has fallen to its floor, is taken as determined.
    """
    floors = _rounding(forms, 16) if floors is None else floors
    root, places = _with_room(root, forms)

    def by_form(root: Array | Reflected, each: tuple[Array, ...]) -> tuple[Root, Gains]:
        form, noise, active, noisy, floor, place = each
        loadings = stage(loaded(form[None], root)[0])
        variance = inner(loadings, loadings)
        informative = active & (noisy | ~(variance <= floor))
        sd = jnp.sqrt(jnp.where(informative, variance + noise**2, 1.0))
        covariances = stage(moved(root, loadings))
        gains = Gains(jnp.where(informative, covariances / sd, 0.0), sd, informative)

        # Reflect the form onto the first column, and shrink that alone. Subtracting the explained
        # part instead would lose a small remainder to rounding.
        column = root.column if isinstance(root, Reflected) else root[:, 0]
        turn = informative & (variance > 0)
        length = jnp.sqrt(jnp.where(turn, variance, 1.0))
        signed = jnp.where(loadings[0] < 0, -length, length)
        height = jnp.where(turn, signed * (loadings[0] + signed), 1.0)
        image = jnp.where(turn, (covariances + signed * column) / height, 0.0)
        shrunk = jnp.where(turn, covariances * (noise / (length * sd)), column)
        if isinstance(root, Reflected):
            put = functools.partial(lax.dynamic_update_index_in_dim, index=place, axis=0)
            return Reflected(shrunk, put(root.images, image), put(root.mirrors, loadings)), gains
        turned = root - image[:, None] * loadings
        return jnp.where(_first(form) == 1, shrunk[:, None], turned), gains

    return _in_turn(by_form, root, (forms, noise, active, noisy, floors, places))


def _absorb(gains: Gains, forms: Array, residuals: Array) -> tuple[Array, Array]:
    """The move in the terms' mean for readings' `residuals`, and each innovation, in sds."""

    def by_form(shift: Array, each: tuple[Array, ...]) -> tuple[Array, Array]:
        direction, sd, form, residual = each
        innovation = (residual - inner(form, shift)) / sd
        return shift + direction * innovation, innovation

    if forms.ndim == 2 and forms.shape[1] > _LONG and SMALL < len(forms) <= forms.shape[1]:
        # The same substitution, but for many particles it is a few matrix products.
        innovations = solve_triangular(_triangle(gains, forms), residuals, lower=True)
        return product(innovations[None], gains.directions)[0], innovations
    unmoved = jnp.zeros_like(forms[0])
    return _in_turn(by_form, unmoved, (gains.directions, gains.sds, forms, residuals))


def _triangle(gains: Gains, forms: Array) -> Array:
    """The lower factor (forms, forms, blocks) that takes innovations to residuals."""
    below = np.tri(len(forms), k=-1, dtype=bool).reshape(len(forms), -1, *[1] * (forms.ndim - 2))
    diagonal = _identity(forms.swapaxes(0, 1)) * gains.sds
    return jnp.where(below, product(forms, gains.directions.swapaxes(0, 1)), diagonal)


narrow, absorb = lone_block_apart(_narrow), lone_block_apart(_absorb)
triangle = lone_block_apart(_triangle)


@lone_block_apart
def revised(
    root: Root, forms: Array, changes: list[Array], may_be_singular: Array
) -> tuple[list[Array], Array]:
    """Learn how far each form is from its mean, for some sets of `changes` (cases, forms, blocks).

    Give how far the noise terms' mean moves in each case, and the root that is left. Nothing is
    inverted, so the forms may be singular. A set that all particles share is worked on once.
    In a block that is not `may_be_singular`, no positive variance is taken for rounding error.
    """
    loadings = loaded(forms, root)
    floors = jnp.maximum(_rounding(forms, 16), _rounding(loadings, 512))
    floors = jnp.where(may_be_singular, floors, 0.0)
    always = jnp.ones(floors.shape, bool)
    rest, gains = _narrow(None, loadings, jnp.zeros_like(floors), always, ~always, floors)
    absorbed = jax.vmap(lambda each: _absorb(gains, loadings, each)[0])
    whole = loaded(_identity(forms), root)
    # The move is linear in the change, so each particle's is one product with these.
    unit_moves = product(absorbed(_identity(forms.swapaxes(0, 1))), whole.swapaxes(0, 1))
    return [product(each, unit_moves) for each in changes], loaded(whole, rest)


def _rounding(forms: Array, ulps: int) -> Array:
    """The variance that an error of this size in each form would give it."""
    by_term = forms.swapaxes(0, 1)
    return (ulps * np.finfo(forms.dtype).eps) ** 2 * inner(by_term, by_term)


def _identity(forms: Array) -> Array:
    """One form for each of their terms."""
    eye = jnp.expand_dims(jnp.eye(forms.shape[1], dtype=forms.dtype), range(2, forms.ndim))
    return jnp.broadcast_to(eye, (len(eye), *forms.shape[1:]))


def _with_room(root: Root, forms: Array) -> tuple[Array | Reflected, np.ndarray]:
    """`root` in the cheaper shape for reflecting `forms`, and each one's place if it is a list."""
    count, terms = forms.shape[:2]
    listed = len(root.images) if isinstance(root, Reflected) else 0
    places = listed + np.arange(count, dtype=np.uint32)
    if not isinstance(root, Reflected | None):
        return root, places
    eye = _identity(forms)
    if terms <= max(SMALL, (listed + count) * (1 if terms > _LONG else 2)):
        return loaded(eye, root), places
    root = root or Reflected(eye[0], forms[:0], forms[:0])
    images, mirrors = (jnp.concatenate([x, jnp.zeros_like(forms)]) for x in root[1:])
    return Reflected(root.column, images, mirrors), places


def _first(vector: Array) -> np.ndarray:
    """1 for the first term and 0 for the others. Unlike a choice, a product with it vectorises."""
    return np.eye(1, len(vector), dtype=vector.dtype).reshape(-1, *[1] * (vector.ndim - 1))


def _in_turn(step: Callable[[Array, Any], Any], carry: Any, forms: tuple[Any, ...]) -> Any:
    """`lax.scan`, as straight code when it is short."""
    if len(forms[0]) > _UNROLLED_FORMS:
        return lax.scan(step, carry, forms)
    outputs = []
    for each in zip(*forms, strict=True):
        carry, output = step(carry, each)
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)
