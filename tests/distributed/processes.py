"""Real processes, joined by gloo over the loopback interface."""

import datetime
import os
import sys

import torch
import torch.distributed as dist


def run_on_ranks(work, count, folder):
    """Each rank's result of `work(rank, folder)`."""
    torch.multiprocessing.spawn(_main, (work, count, folder), count)
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


def _main(rank, work, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(minutes=3),  # a hang becomes a failure
    )
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
