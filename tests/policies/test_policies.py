import platform
from collections import Counter
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization

import onav
from onav.acting.runner import PolicyRunner
from onav.data.batch import Queries, Steps
from onav.data.pipeline import Pipeline
from onav.data.trail import TRAIL_WIDTH, short_moves, trail
from onav.policies import GRU, LSTM, RIM, PolicySpec, Transformer, plain_kernels
from onav.policies.kernels.attention import attention
from onav.policies.kernels.dropout import drop, has_fast_dropout
from onav.policies.kernels.linear import can_pack
from onav.spec.acting_options import ActingOptions
from onav.spec.data_spec import DataSpec
from onav.spec.protocol import load_protocol
from onav.spec.sensors import Observation
from onav.spec.streams import Stream
from tests.policies.variants import VARIANTS, make_policy

LENGTHS = (9, 9, 6, 2, 1)
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def random_steps(policy, lengths=LENGTHS, seed=0):
    """Padding is random too, since nothing may read it."""
    torch.manual_seed(seed)
    size = (len(lengths), lengths[0])
    streams = {
        name: (torch.rand(*size, *s.shape) * (255 if s.is_image else 1)).to(getattr(torch, s.dtype))
        for name, s in policy.spec.streams.items()
    }
    walked = torch.rand(*size, TRAIL_WIDTH) if "trail" in policy.reads else None
    goal, index = torch.randint(3, (size[0], 1)).expand(size), torch.arange(size[1]).expand(size)
    pose = (torch.randn(*size, 2), torch.randn(size))
    return Steps(streams, *pose, goal, torch.randint(7, size), index, lengths, trail=walked)


def pipeline_for(policy):
    protocol = msgspec.structs.replace(load_protocol("hm3d-small"), forward_step=1.5)
    return Pipeline(DataSpec(protocol, policy.spec.streams)).towards(policy.reads)


class Passthrough:
    """Stands in for the encoders: the frames that it is given are already features."""

    def __init__(self, steps):
        self.blank_frames = lambda: {name: 0 * x[0, 0].numpy() for name, x in steps.streams.items()}

    def encode(self, frames, compress):
        return {name: np.stack([each[name] for each in frames]) for name in frames[0]}


@every_variant
def test_stepping_equals_the_whole_pass_as_episodes_come_and_go(variant):
    policy = make_policy(variant).eval()
    steps = random_steps(policy)
    runner = PolicyRunner(
        policy, Passthrough(steps), pipeline_for(policy), ActingOptions(sample=True), lanes=2
    )
    previous, stepped = torch.zeros_like(steps.index), torch.zeros(*steps.index.shape, 6)
    waiting, playing, tick = [3, 0, 4, 2, 1], {}, 0
    while waiting or playing:
        for lane in {0, 1} - set(playing):
            if waiting:
                playing[lane] = (waiting.pop(0), 0)
                runner.reset(lane, policy.spec.goals[steps.goal[playing[lane][0], 0]], tick)
        tick += 1
        # Lanes also pause.
        active = {lane: at for lane, at in playing.items() if (tick + lane) % 4}
        seen = {
            lane: Observation(
                {k: x[at].numpy() for k, x in steps.streams.items()},
                tuple(steps.gps[at].tolist()),
                float(steps.compass[at]),
            )
            for lane, at in active.items()
        }
        for lane, decision in runner.decide(seen).items():
            row, time = playing.pop(lane)
            stepped[row, time] = torch.from_numpy(decision.probabilities).log()
            if time + 1 < LENGTHS[row]:
                playing[lane], previous[row, time + 1] = (row, time + 1), decision.action + 1
    if "trail" in policy.reads:
        paths = zip(
            steps.gps.numpy(), steps.compass.numpy(), previous[:, 1:].numpy() - 1, strict=True
        )
        trails = [trail(gps, turn, short_moves(gps, did, 1.5)) for gps, turn, did in paths]
        steps = replace(steps, trail=torch.from_numpy(np.stack(trails)))
    whole = policy(replace(steps, previous_action=previous)).logits.log_softmax(-1)
    torch.testing.assert_close(steps.pack(stepped), steps.pack(whole), atol=1e-5, rtol=0)


@every_variant
def test_neither_padding_nor_later_steps_nor_other_rows_change_a_logit(variant):
    policy = make_policy(variant).eval()
    steps = random_steps(policy)
    together = policy(steps).logits
    for row, length in ((0, 4), (2, 6), (3, 1)):
        alone = policy(steps.map(lambda x: x[row : row + 1, :length], (length,))).logits  # noqa: B023
        torch.testing.assert_close(alone[0], together[row, :length], atol=1e-5, rtol=0)


def test_padding_in_a_ragged_batch_leaves_the_transformers_cache_alone():
    policy = make_policy("transformer").eval()
    steps, memory = random_steps(policy, (6, 6)), policy.initial_memory(2)
    ragged = steps.map(lambda x: x[:, :5].clone(), (5, 2))
    ragged.index[1, 2:] = 0  # As the collator pads it.
    policy(ragged, memory)
    following = steps.map(lambda x: torch.stack([x[0, 5:6], x[1, 2:3]]), (1, 1))
    torch.testing.assert_close(
        policy(following, memory).logits[:, 0], policy(steps).logits[[0, 1], [5, 2]]
    )


@every_variant
def test_a_policy_knows_whether_it_reads_the_pose(variant):
    policy = make_policy(variant).eval()
    steps = random_steps(policy)
    unknown = replace(steps, gps=steps.gps * np.nan, compass=steps.compass * np.nan)
    unknown = replace(unknown, trail=None if steps.trail is None else steps.trail * np.nan)
    assert policy.reads_pose == bool(policy(unknown).logits.isnan().any())


@pytest.mark.parametrize("kind", ["rim", "transformer", "gru", "lstm"])
def test_the_first_step_is_remembered(kind):
    policy = make_policy(kind).eval()
    steps = random_steps(policy)
    other = steps.gps.clone()
    other[0, 0] += 30
    change = policy(steps).logits - policy(replace(steps, gps=other)).logits
    assert change[0, 2].abs().max() > 1e-5


@pytest.mark.parametrize(
    ("variant", "ignored"), [("rim zero_pose", "gps"), ("gru few inputs", "previous_action")]
)
def test_an_input_that_is_off_has_no_effect(variant, ignored):
    policy = make_policy(variant).eval()
    steps = random_steps(policy)
    changed = replace(steps, **{ignored: getattr(random_steps(policy, seed=1), ignored)})
    assert torch.equal(policy(steps).logits, policy(changed).logits)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name.startswith("rim")])
def test_a_query_is_answered_and_never_changes_the_action_logits(variant):
    policy = make_policy(variant).eval()
    steps = random_steps(policy)
    queries = [
        Queries(torch.randn(5, 9, policy.width), torch.randn(5, 9, 2), torch.randn(5, 9))
        for _ in range(2)
    ]
    asked = [policy(replace(steps, queries=each, wants_cells=True)) for each in queries]
    one, other = (steps.pack(output.recall.answers) for output in asked)
    assert (one - other).abs().amax(1).min() > 1e-2
    for output in asked:
        torch.testing.assert_close(output.logits, policy(steps).logits, atol=1e-5, rtol=0)


def test_rim_answers_from_its_map_and_not_from_the_current_view():
    policy = make_policy("rim", layers=1).eval()
    steps = random_steps(policy, (3,))
    steps = replace(
        steps, queries=Queries(torch.randn(1, 3, policy.width), steps.gps, steps.compass)
    )
    other = steps.streams["rgb"].clone()
    other[0, 1] += 5
    answers = [
        policy(replace(steps, streams=steps.streams | {"rgb": x})).recall.answers[0]
        for x in (steps.streams["rgb"], other)
    ]
    assert torch.equal(answers[0][1], answers[1][1]) and not torch.allclose(
        answers[0][2], answers[1][2]
    )


def test_with_recency_an_older_step_matters_less():
    policy = make_policy("transformer recency", layers=1, step_embedding="none").eval()
    steps = random_steps(policy, (90,)).map(lambda x: x[:, :1].expand_as(x).clone(), (90,))

    def effect(time):
        moved = steps.gps.clone()
        moved[0, time] += 3
        return (policy(replace(steps, gps=moved)).logits - policy(steps).logits)[0, -1].abs().max()

    assert effect(88) > effect(60) > effect(0) > 0


def test_a_frame_is_described_differently_for_each_goal_but_segmented_alike():
    policy = make_policy("gru frames").eval()
    steps = random_steps(policy, (2,))
    one, other = (policy(replace(steps, goal=torch.full((1, 2), goal))).parts for goal in (0, 1))
    key = policy.tokens.inputs["frames"].segments_key
    assert torch.equal(one[key], other[key]) and one[key].shape == (2, 2, 3, 3)
    assert not torch.allclose(one["frames"], other["frames"])


def outputs_and_gradients(policy, steps):
    policy.zero_grad()
    logits = policy(steps).logits
    F.cross_entropy(steps.pack(logits), steps.pack(steps.previous_action) % 6).backward()
    return logits.float(), {name: parameter.grad for name, parameter in policy.named_parameters()}


def operations_in(work):
    with torch.profiler.profile() as profile:
        result = work()
    # `profile.events()` would take seconds to build their tree.
    return result, Counter(event.name() for event in profile.profiler.kineto_results.events())


def assert_each_is_close(found, expected, share):
    """Hold the logits and each gradient to a share of its own size, since many are tiny."""
    assert (found[0] - expected[0]).norm() <= share * expected[0].norm()
    for name, gradient in expected[1].items():
        assert (found[1][name] - gradient).norm() <= share * gradient.norm() + 1e-6, name


@pytest.mark.parametrize(
    ("kind", "bf16", "kernel"),
    [
        ("rim", False, "_Step"),
        ("rim", True, "_Step"),
        ("gru", False, "_Layer"),
        ("gru", True, "_Layer"),
        ("transformer", False, "aten::scaled_dot_product_attention"),
    ],
)
def test_the_fast_kernels_equal_the_plain_ones(kind, bf16, kernel):
    policy = make_policy(kind)
    steps = random_steps(policy, (90, 90, 70, 3))  # Enough rows for several products.
    with torch.autocast("cpu", enabled=bf16):
        fast, used = operations_in(lambda: outputs_and_gradients(policy, steps))
    # With its cache, autocast would add up the plain gradients in bf16.
    with plain_kernels(), torch.autocast("cpu", enabled=bf16, cache_enabled=False):
        plain, plainly_used = operations_in(lambda: outputs_and_gradients(policy, steps))
    assert used[kernel] > plainly_used[kernel]
    assert_each_is_close(fast, plain, 0.02 if bf16 else 1e-4)
    if not bf16:
        torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("variant", ["rim", "transformer frames", "gru", "lstm goal vectors"])
def test_every_layer_with_weights_is_called_so_hooks_see_it(variant):
    policy, called = make_policy(variant), set()
    layers = {m for m in policy.modules() if isinstance(m, torch.nn.Linear | torch.nn.RNNBase)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    outputs_and_gradients(policy, random_steps(policy))
    assert called == layers


class LowRank(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(2, layer.in_features))
        self.up = torch.nn.Parameter(0.1 * torch.randn(layer.out_features, 2))

    def forward(self, weight):
        return weight + self.up @ self.down


class Adapted(LowRank):
    def __init__(self, layer):
        super().__init__(layer)
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x @ self.down.T @ self.up.T


@pytest.mark.parametrize("kind", ["rim", "transformer"])
@pytest.mark.parametrize("way", ["wrapper", "parametrization"])
def test_lora_changes_the_logits_and_gets_the_plain_gradients(kind, way):
    policy = make_policy(kind).requires_grad_(False)
    steps = random_steps(policy)
    before = policy(steps).logits
    for block in policy.blocks:
        if way == "wrapper":
            block.value = Adapted(block.value)
        else:
            register_parametrization(block.value, "weight", LowRank(block.value))
    logits, gradients = outputs_and_gradients(policy, steps)
    assert not torch.allclose(logits, before, atol=1e-3)
    assert {name for name, g in gradients.items() if g is not None and g.any()} == {
        name for name in gradients if name.endswith((".up", ".down"))
    }
    with plain_kernels():
        plain = outputs_and_gradients(policy, steps)
    torch.testing.assert_close((logits, gradients), plain, atol=1e-6, rtol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="weights are packed on x86 only")
@pytest.mark.parametrize("kind", ["rim", "gru"])
@pytest.mark.parametrize("bf16", [False, True])
def test_packed_weights_equal_plain_ones(kind, bf16, monkeypatch):
    if bf16 and not can_pack(torch.bfloat16):
        pytest.skip("oneDNN has no bf16 on this CPU")
    policy = make_policy(kind)
    steps = random_steps(policy)
    with torch.autocast("cpu", enabled=bf16):
        plain = outputs_and_gradients(policy, steps)
    monkeypatch.setattr("onav.policies.kernels.linear._FEWEST_WORTH_IT", 0)
    with torch.autocast("cpu", enabled=bf16):
        packed, used = operations_in(lambda: outputs_and_gradients(policy, steps))
    assert used["mkldnn::_linear_pointwise"]
    torch.testing.assert_close(packed, plain, atol=0.02 if bf16 else 1e-6, rtol=1e-4)
    assert_each_is_close(packed, plain, 0.1 if bf16 else 1e-4)


def test_compiled_rim_equals_the_plain_one(monkeypatch):
    """Traced and differentiated as with Inductor, whose code generation takes minutes on a CPU."""
    policy = make_policy("rim", layers=1)
    steps = random_steps(policy, (3, 3, 3, 2, 2))
    plain = outputs_and_gradients(policy, steps)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    policy.compile_for_training()
    torch.testing.assert_close(outputs_and_gradients(policy, steps), plain, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        (Transformer, {"width": 30, "heads": 4}, "multiple of policy.heads"),
        (LSTM, {"width": 30, "join": "concat", "inputs": ("rgb", "gps")}, "288 wide together"),
        (GRU, {}, "has no depth"),
        (GRU, {"inputs": ("trail",), "zero_pose": True}, "rules it out"),
        (RIM, {"cell_positions": False, "inputs": ("rgb",)}, "needs policy.cell_positions"),
    ],
)
def test_options_that_cannot_work_are_refused(kind, options, complaint):
    spec = PolicySpec({"rgb": Stream("float16", (4,))}, ("bed",), 9)
    with pytest.raises(onav.OnavError, match=complaint):
        kind(spec, **({"inputs": ("rgb",)} if kind is Transformer else {}) | options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_dropout_is_independent_unbiased_and_the_same_backward(dtype):
    torch.manual_seed(0)
    x = torch.ones(512, 512, dtype=dtype).T.requires_grad_()
    first, second = drop(x, 0.2), drop(x, 0.2)
    first.sum().backward()
    assert first.unique().tolist() == [0, 1.25] and torch.equal(x.grad, first)
    lost = (first == 0).float()
    assert float(lost.mean()) == pytest.approx(0.2, abs=0.003)
    for other in (second == 0, lost.roll(1, 0), lost.roll(1, 1), lost.roll(2, 1)):
        assert float((lost * other).mean()) == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize(
    "limit", [{"causal": True}, {"bias": (1 - torch.eye(40)).log() + torch.arange(40) / 9}, {}]
)
def test_cpu_attention_with_dropout_equals_sdpa_when_nothing_is_dropped(limit):
    torch.manual_seed(0)
    inputs = torch.randn(3, 4, 40, 32, requires_grad=True)
    fast, plain = (attention(*inputs, heads=4, dropout=p, **limit) for p in (1e-12, 0))
    assert has_fast_dropout(inputs[0])
    results = [(out, torch.autograd.grad(out.square().sum(), inputs)) for out in (fast, plain)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
