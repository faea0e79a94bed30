"""One of two processes, each with two CPU devices. Prints a digest of its state."""

import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import stable_state as ss


def train(place):
    """The bits of Adam's moments after three steps, which must take one compile."""
    tx = ss.stabilize(optax.adam(0.125), state_dtype=jnp.bfloat16, rounding="stochastic", key=0)

    def step(carry):
        updates, state = tx.update(carry[0], carry[1], carry[0])
        return carry[0] + updates, state

    w = place(np.linspace(1, 2, 64, dtype=np.float32))
    carry = w, tx.init(w)
    ss.testing.assert_compiles_once(step, carry)
    for _ in range(3):
        carry = jax.jit(step)(carry)
    nu = multihost_utils.process_allgather(
        ss.cast_like(carry, (w, tx.init(w)))[1].inner[0].nu, True
    )
    return hashlib.sha256(np.asarray(nu).tobytes()).hexdigest()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
    digest = train(lambda x: jax.make_array_from_callback(x.shape, rows, lambda index: x[index]))
    print("digest", mesh.size, digest)
