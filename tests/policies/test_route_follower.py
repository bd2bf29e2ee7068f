"""What the route follower does whatever its weights are."""

import pytest
import torch

import onav
from onav.contrib.furnished.routes import PROSPECTS, REPEATS
from onav.policies import PolicySpec, RouteFollower
from onav.spec.actions import Action

MANY = 500


@pytest.fixture
def scores():
    torch.manual_seed(0)
    policy = RouteFollower(PolicySpec(dict(onav.Routes.writes), ("bed",), 500))
    module = policy.tokens.parts["scores"].double().requires_grad_(False)
    module.direction.weight *= 10  # So that the directions differ by more than a turn costs.
    return module


def situations():
    routes = torch.rand(MANY, *onav.Routes.writes["routes"].shape).double()
    prospects = torch.rand(MANY, sum(PROSPECTS)).double()
    prospects[:, -2:] = 0
    return routes, prospects, torch.zeros(MANY, dtype=torch.long)


def test_a_mirrored_house_gets_mirrored_actions(scores):
    routes, *rest = situations()
    mirrored = scores(routes.flip(1).roll(1, dims=1), *rest)
    torch.testing.assert_close(mirrored[:, [0, 1, 3, 2, 4, 5]], scores(routes, *rest))


def test_it_turns_one_way_and_then_walks(scores):
    routes, prospects, previous = situations()
    taken = []
    for _ in range(7):
        action = 1 + scores(routes, prospects, previous)[:, 1:].argmax(1)
        for turn, shift in ((Action.TURN_LEFT, -1), (Action.TURN_RIGHT, 1)):
            routes[action == turn] = routes[action == turn].roll(shift, dims=1)
        previous = action + 1
        taken.append(action)
    left, right = ((torch.stack(taken) == turn).any(0) for turn in (2, 3))
    assert left.any() and right.any() and not (left & right).any()
    assert (taken[-1] == Action.MOVE_FORWARD).all()


def test_no_loop_lasts(scores):
    routes, prospects, previous = situations()
    trodden, hesitant, lingering = routes.clone(), prospects.clone(), prospects.clone()
    trodden[:, 0, REPEATS] = hesitant[:, -2] = lingering[:, -1] = 20
    assert (scores(trodden, prospects, previous).argmax(1) != Action.MOVE_FORWARD).all()
    assert (scores(routes, hesitant, previous)[:, 1:].argmax(1) + 1 == Action.MOVE_FORWARD).all()
    assert (scores(routes, lingering, previous).argmax(1) == Action.STOP).all()


def test_it_names_the_transform_that_it_needs():
    with pytest.raises(onav.OnavError, match=r"needs onav\.Routes"):
        RouteFollower(PolicySpec({}, ("bed",), 500))
