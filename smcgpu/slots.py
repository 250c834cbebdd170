"""Things of varying number, held in a fixed number of slots."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from smcgpu.compiler.tracing import require
from smcgpu.errors import Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """A collection of up to `capacity` items. It is a pytree, so it may be part of the state.

    Running out of slots is an `InferenceError` that names the collection.

    Attributes:
        items: A pytree of arrays with the slots first. What is in an unused slot means nothing.
        used: For each slot, whether it holds an item. Mask sites by it.
        name: For messages.

    Example:
        >>> import smcgpu
        >>> queue = smcgpu.Slots.empty("queue", 3, {"age": 0.0}).add({"age": 2.0})
        >>> int(queue.count), queue.items["age"].tolist()
        (1, [2.0, 0.0, 0.0])
    """

    items: Any
    used: Array
    name: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, name: str, capacity: int, blank: Any = None) -> Self:
        """Every slot holds `blank`, a pytree like one item, and is unused."""
        items = jax.tree.map(lambda x: jnp.broadcast_to(x, (capacity, *jnp.shape(x))), blank)
        return cls(items, jnp.zeros(capacity, bool), name)

    @property
    def capacity(self) -> int:
        return self.used.shape[-1]

    @property
    def count(self) -> Array:
        return self.used.sum(-1)

    def reserve(self, count: ArrayLike) -> tuple[Self, Array]:
        """With the first `count` unused slots marked as used, and a mask of those."""
        advice = f"Raise the capacity of {self.name!r}, which is {self.capacity}"
        require(self.name, self.count + count <= self.capacity, Status.NO_ROOM, advice)
        taken = ~self.used & (jnp.cumsum(~self.used) <= count)
        return dataclasses.replace(self, used=self.used | taken), taken

    def add(self, item: Any, when: ArrayLike = True) -> Self:
        """With `item` in the first unused slot, if `when` is true."""
        slots, taken = self.reserve(jnp.asarray(when, bool).astype(int))
        return slots.put(item, taken)

    def put(self, items: Any, where: ArrayLike = True) -> Self:
        """With `items`, one for all slots or one for each, in the slots that `where` marks."""

        def chosen(old: Array, new: Array) -> Array:
            mask = jnp.broadcast_to(where, self.capacity)
            return jnp.where(jnp.expand_dims(mask, range(1, old.ndim)), new, old)

        return dataclasses.replace(self, items=jax.tree.map(chosen, self.items, items))

    def remove(self, where: ArrayLike) -> Self:
        return dataclasses.replace(self, used=self.used & ~jnp.asarray(where, bool))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChineseRestaurant:
    """The seating of a Chinese restaurant process, with room for a fixed number of tables.

    Attributes:
        tables: Slots whose items are the numbers of customers. Tables open in order, from 0.
    """

    tables: Slots

    @classmethod
    def empty(cls, name: str, capacity: int) -> Self:
        return cls(Slots.empty(name, capacity, 0))

    def seat(
        self, name: str, concentration: ArrayLike, discount: ArrayLike = 0.0
    ) -> tuple[Array, Self]:
        """Draw the next customer's table, at the site `name`. Also give the seating after that.

        A `discount` above 0 makes it the Pitman-Yor process.
        """
        customers, opened = self.tables.items, self.tables.count
        places = jnp.arange(self.tables.capacity + 1)  # the last shows that there is no room
        unopened = jnp.where(opened > 0, concentration + discount * opened, 1.0) * (
            places == opened
        )
        weights = jnp.where(places < opened, jnp.append(customers, 0) - discount, unopened)
        table = numpyro.sample(name, dist.Categorical(weights / weights.sum()))
        tables = self.tables.reserve(table == opened)[0].put(customers + (places[:-1] == table))
        return table, dataclasses.replace(self, tables=tables)
