"""Policies as users write them."""

import torch

from onav.policies import GRU


class Greedy(GRU):
    def recall(self, tokens, steps, memory):
        torch.empty(2**60, dtype=torch.uint8)


class FrozenEncoder(GRU):
    def __init__(self, spec, **options):
        super().__init__(spec, **options)
        self.tokens.requires_grad_(False)
