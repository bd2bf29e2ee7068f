"""Policies as users write them."""

import time

import torch
import torch.distributed as dist

from onav.encoders import Encoder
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


class Fickle(GRU):
    """It has a weight that is one number, one that few batches use, and one that none does."""

    def __init__(self, spec, **options):
        super().__init__(spec, **options)
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.for_long_episodes = torch.nn.Parameter(torch.ones(1, self.width))
        self.unused = torch.nn.Parameter(torch.ones(2, 2))

    def recall(self, tokens, steps, memory):
        is_late = steps.index[..., None] >= 20
        if is_late.any():
            tokens = tokens + is_late * self.for_long_episodes
        return super().recall(tokens * self.gain, steps, memory)


class SmallBackbone(Encoder):
    def __init__(self, sensor, camera):
        super().__init__(sensor, camera)
        self.layer = torch.nn.Conv2d(3, 4, 16, stride=16)

    def forward(self, batch):
        return self.layer(batch.movedim(3, 1) / 255).flatten(1)
