"""Policies. Recipes name these classes, and a policy of your own subclasses `Policy`."""

from onav.data.batch import Steps
from onav.policies.inputs.module import PolicySpec
from onav.policies.policy import Memory, Policy, Recall
from onav.policies.recurrent import GRU, LSTM
from onav.policies.rim import RIM
from onav.policies.transformer import Transformer

__all__ = ["GRU", "LSTM", "RIM", "Memory", "Policy", "PolicySpec", "Recall", "Steps", "Transformer"]
