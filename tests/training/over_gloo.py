"""The onav command for ranks that share a GPU. NCCL refuses that, so they meet over gloo."""

import sys

import torch
import torch.distributed as dist

import onav.training.rank  # noqa: F401  (Its imports look up the operator that is replaced below.)
from onav.cli.main import main

_join = dist.init_process_group


def join(backend, device_id, **options):
    _join("gloo", **options)


def gather(part, ranks, group):
    """torch's own crashes when gloo is given a tensor on a GPU."""
    whole = part.new_empty(ranks * len(part), *part.shape[1:])
    dist.all_gather_into_tensor(whole, part)
    return whole


if __name__ == "__main__":
    dist.init_process_group = join
    gather.default = torch.ops._c10d_functional.all_gather_into_tensor.default
    torch.ops._c10d_functional.all_gather_into_tensor = gather
    sys.exit(main(sys.argv[1:]))
