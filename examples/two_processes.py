"""Two processes each hold half of the rows of one problem, and exchange only p × p summaries.

Run with no arguments: it starts both, on this machine's loopback address.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxwls


def rows_of(process):
    rng = np.random.default_rng(process)
    X = rng.normal(size=(100_000, 8)).astype(np.float32)
    return X, X @ np.arange(8, dtype=np.float32) + rng.normal(size=len(X)).astype(np.float32)


def work(process, address):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    by_rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    X, y = (jax.make_array_from_process_local_data(by_rows, a) for a in rows_of(process))
    coef = np.asarray(jaxwls.solve(X, y))

    everything = (
        np.concatenate(parts, dtype=float) for parts in zip(rows_of(0), rows_of(1), strict=True)
    )
    np.testing.assert_allclose(coef, np.linalg.lstsq(*everything)[0], rtol=1e-6)
    print(f"process {process} has {coef.round(3)}")
    jax.distributed.shutdown()


if len(sys.argv) > 1:
    work(int(sys.argv[1]), sys.argv[2])
else:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, str(i), address]) for i in range(2)]
    try:
        sys.exit(any([worker.wait(300) for worker in workers]))  # noqa: C419
    finally:
        for worker in workers:
            worker.kill()
