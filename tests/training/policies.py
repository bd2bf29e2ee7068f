"""Policies as users write them."""

import time

import torch
import torch.distributed as dist

from onav.policies import GRU


class Greedy(GRU):
    def recall(self, tokens, steps, memory):
        torch.empty(2**60, dtype=torch.uint8)


class FrozenEncoder(GRU):
    def __init__(self, spec, **options):
        super().__init__(spec, **options)
        self.tokens.requires_grad_(False)


class Hanging(GRU):
    """The last rank never ends its third step."""

    steps_begun = 0

    def recall(self, tokens, steps, memory):
        self.steps_begun += 1
        is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        if is_last and self.steps_begun == 3:
            time.sleep(3600)
        return super().recall(tokens, steps, memory)
