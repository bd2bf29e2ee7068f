"""The set-up that a request asks for."""

from onav.training.request import Request
from onav.training.rollout_setup import RolloutSetup
from onav.training.setup import Setup


def setup_for(request: Request) -> Setup:
    if request.command == "reinforce":
        return RolloutSetup(request)
    return Setup(request)
