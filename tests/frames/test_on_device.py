"""Frames that are augmented and resized on the model's device, against the same on the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import onav
from onav.data import batched
from onav.encoders.device_operations import can_run_on_device, prepare_on_device
from onav.encoders.views import View
from onav.spec.recipe import load_recipe
from onav.support.frame_operations import prepare
from onav.training.request import Request
from onav.training.setup import Setup

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
WHOLE_AND_RESIZED = {"window": None, "step_budget": 999, "encoders.rgb.size": [40, 72]}
METHODS = ("bilinear", "bicubic", "box", "nearest", "lanczos", "hamming")
VIEWS = (
    View((37, 50), (37, 50)),
    View((24, 32), (24, 32)),
    View((100, 133), (96, 96)),
    View((30, 64), (64, 64)),
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_a_view_has_pillows_very_pixels(method, device):
    colour = np.random.default_rng(0).integers(256, size=(3, 48, 64, 3), dtype=np.uint8)
    as_colour = [{"do": "from_bytes"}, {"do": "to_bytes", "channels": 3}]
    for view in VIEWS:
        for frames, first in ((colour, []), (colour[..., :1], as_colour)):
            operations = [*first, *view.operations(method, (124, 116, 104))]
            assert can_run_on_device(operations)
            found = prepare_on_device(torch.from_numpy(frames).to(device), operations)
            np.testing.assert_array_equal(found.cpu(), prepare(frames, operations))


def test_other_operations_stay_on_the_host():
    resizing = {"do": "resize", "width": 8, "height": 8, "method": "box"}
    assert not can_run_on_device([{"do": "jpeg", "quality": 75}])
    assert not can_run_on_device([{"do": "from_bytes"}, resizing])


def set_up(frames, **settings):
    settings = {"augmentation.draw_per": "step", "augmentation.mirror": True, **settings}
    recipe = load_recipe("tiny-finetune", {**WHOLE_AND_RESIZED, **settings})
    return Setup(Request(recipe, (frames,), frames / "unused"))


def on_the_host(loader, name):
    """The first epoch's inputs of one demonstration, with all its transforms run by `apply`."""
    place = [stored.name for stored in loader.demonstrations].index(name)
    random = np.random.default_rng((loader.seed, 0, place))
    return loader.examples.make(loader.demonstrations[place], random).inputs


@pytest.mark.parametrize("device", DEVICES)
def test_the_host_only_decodes_and_the_device_gives_its_pixels(frames, device):
    loader = set_up(frames).loader(0, device=device)
    own = loader.load(0)
    for loaded in own.micro_batches:
        stored = loaded.steps.streams["rgb"]
        assert (stored.dtype, stored.shape[2:]) == (torch.uint8, (48, 64, 3))
        assert stored.device == torch.device(device)
        batch = own.finish(loaded)
        assert batch.steps.streams.keys() == {"rgb_pixels"}
        for row, name in enumerate(batch.names):
            found = batch.row(row).steps.streams["rgb_pixels"][0].cpu().numpy()
            expected = np.asarray(on_the_host(loader, name)["rgb_pixels"])
            errors = np.abs(found - expected.astype(int))
            assert errors.max() <= 3 and errors.mean() < 0.01  # A tie may be rounded otherwise.


class Brightest(onav.Transform):
    reads = ("rgb",)
    writes = {"brightest": onav.Stream("float32", (1,), "vector")}

    def apply(self, arrays, random):
        return {"brightest": arrays["rgb"].max((1, 2, 3))[:, None]}


def test_a_later_transform_still_reads_the_augmented_frames(frames):
    setup = set_up(
        frames,
        transforms=[{"class_path": f"{__name__}.Brightest"}],
        **{"policy.inputs": ["rgb", "brightest"]},
    )
    own = setup.loader(0).load(0)
    steps = own.micro_batches[0].row(0).steps
    brightest = steps.packed("brightest")[:, 0]
    assert torch.equal(brightest, steps.packed("rgb").flatten(1).amax(1).float())
    plain = set_up(frames, **{"policy.inputs": ["rgb"]}).loader(0).load(0).micro_batches[0]
    assert not torch.equal(steps.packed("rgb"), plain.row(0).steps.packed("rgb"))
    assert own.finish(own.micro_batches[0]).steps.streams.keys() == {"rgb_pixels", "brightest"}


class Reconstruction(onav.policies.Loss):
    key = "frames"

    def stored_target(self, stored, categories, goal):
        return stored["actions"]

    def draw_for_window(self, window, random):
        return {"pixels": np.asarray(window["rgb_pixels"])}


def test_a_loss_that_draws_for_a_window_gets_the_frames_that_the_policy_reads(frames):
    loader = set_up(frames, batch_size=1, **{"augmentation.mirror": False}).loader(0)
    examples = replace(loader.examples, losses=[Reconstruction(None)])
    usual, drawing = loader.load(0), replace(loader, examples=examples).load(0)
    expected = usual.finish(usual.micro_batches[0]).steps.streams["rgb_pixels"]
    found = drawing.finish(drawing.micro_batches[0])
    assert torch.equal(found.targets["pixels"], found.steps.streams["rgb_pixels"])
    assert (found.targets["pixels"] != expected).float().mean() < 0.01


def test_no_tensor_of_the_devices_work_is_left_on_the_host(frames, monkeypatch):
    own = set_up(frames, batch_size=2).loader(0).load(0)
    monkeypatch.setattr(batched, "_VALUES_AT_ONCE", {"meta": 2**19})
    finish = own.finish.__self__._device_work
    finished = finish(own.micro_batches[0].to(torch.device("meta")))
    pixels = finished.steps.streams["rgb_pixels"]
    assert pixels.is_meta and pixels.shape[2:] == (40, 72, 3)
