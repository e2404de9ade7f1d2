"""Where the ranks of a job on one machine find each other."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from lightning import Trainer

LOOPBACK = "127.0.0.1"


def loopback_store() -> dist.TCPStore:
    """Serve a rendezvous on a free port of the loopback interface. torch's own listens on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


@contextmanager
def private_rendezvous(trainer: Trainer | None = None) -> Iterator[None]:
    """Have the ranks of one job that starts in this block meet, and gloo talk, out of other machines' reach.

    Given a trainer, it acts only if that trainer is about to start all of its ranks itself.
    """
    if trainer is not None:
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        if cluster is None or cluster.creates_processes_externally or trainer.num_nodes > 1:
            yield
            return
    store = loopback_store()
    interface = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "")
    settings = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Rank 0 joins this store instead of serving another.
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", interface),
    }
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
