"""Policies that misbehave."""

import torch

from onav.policies import GRU


class Greedy(GRU):
    def recall(self, tokens, steps, memory):
        torch.empty(2**60, dtype=torch.uint8)
