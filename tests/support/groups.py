"""Real groups of processes, with gloo on loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 900  # seconds; only a hang takes this long
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Ranks are forked from a server that has done these imports, which take longer than any check.
_PRELOAD = ["torch._dynamo", "kstgp_fast.distributed", "pytest"]


def _rank(rank, ranks, folder, check, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    store, timeout = Path(folder, "store").as_uri(), datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    check(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def start_group(ranks, folder, check, *arguments):
    multiprocessing.set_forkserver_preload(_PRELOAD)
    return torch.multiprocessing.start_processes(
        _rank, (ranks, folder, check, arguments), ranks, join=False, start_method="forkserver"
    )


def run_group(ranks, check, *arguments):
    """Calls ``check(*arguments)`` on every rank, and raises if it does on any."""
    with tempfile.TemporaryDirectory() as folder:
        group = start_group(ranks, folder, check, *arguments)
        while not group.join():
            pass
