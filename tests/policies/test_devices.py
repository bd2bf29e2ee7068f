"""Every policy, input module and loss keeps its tensors on the device that it was moved to.

Fake CUDA tensors run forward passes under CUDA's autocast rules, and the meta device runs backward
passes. Neither needs a GPU.
"""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import onav
from onav.data.collator import collate
from onav.policies import InputModule, Loss, Policy, PolicySpec, RouteFollower, Vector
from onav.policies.inputs.goal_streams import GoalStream
from onav.policies.memories.recurrent import _Recurrent
from onav.spec.recipe import load_recipe
from onav.spec.streams import STEP_STREAMS, Stream
from onav.support.components import build
from onav.training.objective import Objective
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import ALL_TASKS
from tests.policies.variants import VARIANTS, make_policy

TOKENS = Stream("float16", (3, 4, 8), "tokens")
POOLED = Stream("float16", (8,), "vector", per="episode")
EVERY_KIND = {
    "rgb": TOKENS,
    "depth": TOKENS,
    "room": Stream("int64", (), "category", classes=3),
    "pointgoal_with_gps_compass": Stream("float32", (2,), "vector"),
    "imagegoal": Stream("uint8", (24, 32, 3), "color", per="episode"),
    "instance_imagegoal": POOLED,
    "goal_text": Stream("float16", (5, 8), "tokens", per="episode"),
}
FEATURE_MAP = {"class_path": "onav.policies.FeatureMap", "streams": ["depth"], "values": 24}


@torch.library.register_fake("aten::_thnn_fused_gru_cell")
def _(from_input, from_state, state, *biases):
    """torch has no fake of its own for CUDA's GRU."""
    return torch.empty_like(state), state.new_empty(len(state), 5 * state.shape[1])


class Forgetful(Vector):
    def forward(self, values):
        return super().forward(values) + torch.arange(self.width)


def with_inputs(*inputs):
    return build(VARIANTS["gru"] | {"inputs": inputs}, Policy, PolicySpec(EVERY_KIND, ("a",), 9))


POLICIES = {name: lambda name=name: make_policy(name, dropout=0.1) for name in VARIANTS} | {
    "every input": lambda: with_inputs(*EVERY_KIND.keys() - {"depth"}, FEATURE_MAP),
    "routes": lambda: RouteFollower(PolicySpec(dict(onav.Routes.writes), ("a",), 9)),
}


def blank_case(policy, lengths=(3, 2)):
    streams = {name: policy.spec.stream(name) for name in (*STEP_STREAMS, *policy.reads)}
    streams["index"] = Stream("int64", ())
    targets = dict.fromkeys(("weights", "shares"), Stream("float32", ()))
    targets["labels"] = Stream("int64", ())

    def rows(wanted):
        return [{k: np.zeros((n, *s.shape), s.dtype) for k, s in wanted.items()} for n in lengths]

    return Objective(policy, budget=4), collate(rows(streams), [""] * len(lengths), rows(targets))


def on_fake_cuda(objective, batch):
    cuda = torch.device("cuda:0")
    without_cudnn = torch.backends.cudnn.flags(enabled=False)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad(), without_cudnn:
        for module in objective.modules():  # Module.to would ask the driver.
            for name, x in [*module.named_parameters(recurse=False)]:
                setattr(module, name, torch.nn.Parameter(mode.from_tensor(x).to(cuda), False))
            for name, x in [*module.named_buffers(recurse=False)]:
                setattr(module, name, mode.from_tensor(x).to(cuda))
        moved = batch._map(lambda x: mode.from_tensor(x).to(cuda), batch.steps.lengths)
        torch.set_autocast_enabled("cuda", True)  # torch.autocast turns itself off without a GPU.
        try:
            losses, _ = objective(moved)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert losses.device == cuda and losses.dtype == torch.float32


def on_meta(objective, batch):
    losses, _ = objective.to("meta")(batch.to(torch.device("meta")))
    losses.sum().backward()
    assert {p.grad.device.type for p in objective.parameters() if p.grad is not None} == {"meta"}


@pytest.fixture(params=[on_fake_cuda, on_meta])
def run_elsewhere(request):
    return request.param


@pytest.mark.parametrize("name", POLICIES)
def test_each_policy(name, run_elsewhere):
    run_elsewhere(*blank_case(POLICIES[name]()))


def with_every_loss(packed, recipe):
    overrides = {**ALL_TASKS, "auxiliary.segmentation": 1, "batch_size": 2, "window": 3}
    setup = Setup(Request(load_recipe(recipe, overrides), (packed,), packed / "unused"))
    return setup.objective, setup.loader(0).load(0).micro_batches[0]


@pytest.mark.parametrize("recipe", ["tiny-rim", "tiny-transformer"])
def test_each_loss(recipe, packed, run_elsewhere):
    run_elsewhere(*with_every_loss(packed, recipe))


def test_a_tensor_that_is_left_on_the_cpu_is_caught(run_elsewhere):
    planted = {"class_path": f"{__name__}.Forgetful", "streams": ["gps"]}
    with pytest.raises(RuntimeError, match="(?i)device"):
        run_elsewhere(*blank_case(with_inputs(planted)))


def subclasses(base):
    return {own for each in base.__subclasses__() for own in (each, *subclasses(each))}


def test_no_class_is_left_out(packed):
    built = [*(make() for make in POLICIES.values()), with_every_loss(packed, "tiny-rim")[0]]
    covered = {type(module) for each in built for module in each.modules()}
    every = subclasses(Policy) | subclasses(InputModule) | subclasses(Loss)
    own = {each for each in every if each.__module__.startswith("onav.")}
    assert own - covered == {GoalStream, _Recurrent}
