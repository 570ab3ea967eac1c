"""k-means over points that are spread among ranks: two Rutile kernels a round, with an all-reduce between them.

    torchrun --nproc-per-node 2 kmeans.py

It uses NCCL if each rank can have a GPU of its own, and else gloo. On NCCL the host waits for nothing until the end.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

import rutile

POINTS, CENTRES, ROUNDS = 20_000, 6, 10


def with_rutile(points, centres):
    kernels = rutile.load(Path(__file__).with_name("kmeans.rs"))  # One rank compiles, and the others wait for it.
    totals = centres.new_zeros(len(centres), 3)
    for _ in range(ROUNDS):
        kernels.assign(points, centres, totals)
        dist.all_reduce(totals)
        kernels.recentre(totals, centres)
    return centres


def with_pytorch(points, centres):
    for _ in range(ROUNDS):
        nearest = torch.cdist(points, centres).argmin(1)
        centres = torch.stack([points[nearest == each].mean(0) for each in range(len(centres))])
    return centres


def main():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    turns = torch.arange(POINTS) % CENTRES * (2 * torch.pi / CENTRES)
    points = 10 * torch.stack([turns.cos(), turns.sin()], 1) + torch.randn(POINTS, 2)
    share = points.tensor_split(ranks)[rank]
    found = with_rutile(share.to(device), points[:CENTRES].to(device, copy=True))

    torch.testing.assert_close(found.cpu(), with_pytorch(points, points[:CENTRES]), rtol=0, atol=1e-3)
    if rank == 0:
        print(f"{ranks} ranks on {dist.get_backend()} and {device.type} found the centres that PyTorch does")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
