"""A policy that scores every direction with one small network, and heads for the best.

A direction's score stays the same while the agent turns, and a turn costs by its size. So a turn
toward the best direction only makes that one better, and the agent does not dither between two.
"""

import math

import torch
from einops import einsum
from torch import Tensor, nn
from torch.nn import functional as F

from onav.contrib.furnished.route_search import DIRECTIONS
from onav.contrib.furnished.routes import PROSPECTS, REPEATS
from onav.data.batch import Steps
from onav.policies.base import Memory
from onav.policies.heads.head import NextAction
from onav.policies.inputs.module import InputModule, PolicySpec
from onav.policies.policy import Policy, Recall
from onav.spec.actions import Action
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

_STREAMS = ("routes", "prospects", "previous_action")
_NEVER = -30.0
"""This is the logit of looking up and of looking down."""
_LOGIT_SCALE = 3
_IMPATIENCE = 3


class DirectionScores(InputModule):
    """Scores each direction and stopping. Its part of the token is the actions' logits."""

    def __init__(self, spec: PolicySpec, *, hidden: PositiveInt) -> None:
        super().__init__(spec, streams=_STREAMS, width=len(Action))
        channels = spec.stream("routes").shape[1]
        sighting, surroundings, view, *_ = PROSPECTS
        places = torch.arange(DIRECTIONS)
        apart = (places[:, None] - places) % DIRECTIONS
        apart = torch.minimum(apart, apart.T)
        # Left and right are summed, so a mirrored house gets mirrored actions.
        wide = (apart * math.tau / DIRECTIONS).cos() / 2
        kernels = [apart == 0, apart == 1, apart == 2, wide, torch.full_like(wide, 1 / 4)]
        self.kernels: Tensor
        self.turns: Tensor
        self.register_buffer("kernels", 2 * torch.stack(kernels), persistent=False)
        self.register_buffer("turns", apart[0].float(), persistent=False)
        self.direction = nn.Linear(len(kernels) * channels, hidden)
        self.situation = nn.Linear(sighting + surroundings, hidden)
        self.score = nn.Sequential(nn.ReLU(), *_one_value(hidden, hidden))
        self.stop = nn.Sequential(*_one_value(sighting + view, hidden))
        self.costs = nn.Parameter(torch.zeros(4))

    def forward(self, routes: Tensor, prospects: Tensor, previous_action: Tensor) -> Tensor:
        """Return logits [N, 6], given `routes` [N, DIRECTIONS, C] and `prospects` [N, P]."""
        routes = routes.to(self.costs.dtype)
        prospects = prospects.to(self.costs.dtype)
        sighting, surroundings, view, hesitation, lingering = prospects.split(PROSPECTS, dim=1)
        around = einsum(self.kernels, routes.clamp(max=1.5), "k to of, n of c -> n to k c")
        situation = self.situation(torch.cat([sighting, surroundings], dim=1))[:, None]
        scores = _LOGIT_SCALE * self.score(self.direction(around.flatten(2)) + situation)[..., 0]
        each_turn, any_turn, turning_back, repeating = F.softplus(self.costs)
        # Hesitation, repeats and lingering grow without a limit, so no loop lasts.
        any_turn = any_turn + _IMPATIENCE * hesitation
        scores = scores - (1 + repeating) * routes[..., REPEATS]
        scores = scores - each_turn * self.turns - any_turn * (self.turns > 0)
        behind = DIRECTIONS // 2
        previous = previous_action - 1
        left = scores[:, 1 : behind + 1].amax(1) + turning_back * (previous == Action.TURN_LEFT)
        right = scores[:, behind:].amax(1) + turning_back * (previous == Action.TURN_RIGHT)
        motions = torch.stack([scores[:, 0], left, right], dim=1)
        stop = _LOGIT_SCALE * (self.stop(torch.cat([sighting, view], dim=1)) - 1) + lingering
        logits = torch.cat([stop, motions - motions.amax(1, keepdim=True)], dim=1)
        return F.pad(logits, (0, len(Action) - logits.shape[1]), value=_NEVER)


def _one_value(inputs: int, hidden: int) -> list[nn.Module]:
    """Return the layers of a small network that has one output."""
    return [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1)]


class RouteFollower(Policy):
    """Learns which of the `Routes` to take, and when to stop. The map is its only memory.

    It never looks up or down.

    Args:
        spec: The streams and goals that the policy takes from its data.
        hidden: The width of its layers.
    """

    def __init__(self, spec: PolicySpec, *, hidden: PositiveInt = 32) -> None:
        if "prospects" not in spec.streams:
            raise OnavError("A RouteFollower needs onav.Routes among the recipe's transforms.")
        scores = {"class_path": f"{__name__}.DirectionScores", "name": "scores", "hidden": hidden}
        super().__init__(
            spec, width=len(Action), inputs=(scores,), join="concat", step_embedding="none"
        )
        self.head = NextAction(spec, len(Action), layers=())

    def initial_memory(self, rows: int) -> Memory:
        return ()

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        return Recall(tokens, ())
