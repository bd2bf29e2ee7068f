"""Which of the data's streams go into a VLM's prompt, into its frames, and into its state."""

from collections.abc import Sequence

from onav.encoders.vlm.families import Grid
from onav.encoders.vlm.tower import Tower, VisionTower
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import Input
from onav.spec.streams import goal_streams
from onav.support.components import Component, import_class
from onav.support.errors import OnavError
from onav.support.fingerprints import list_differences


class Streams:
    """A policy's inputs, sorted. All that shows the goal is read, whether it is named or not.

    Attributes:
        texts: The goal's text, which goes into the prompt.
        goal_images: The goal's images, which go into the prompt.
        frames: The colour cameras, whose frames the vision tower reads at each step.
        state: All other inputs, whose embedding is added to the frames' tokens.
        encoded: The images whose tokens were computed ahead.
    """

    def __init__(self, spec: PolicySpec, inputs: Sequence[Input]) -> None:
        self._spec = spec
        self.texts = goal_streams(spec.streams, "text")
        self.goal_images = goal_streams(spec.streams, "image")
        for name in self.texts:
            if spec.streams[name].kind != "text":
                raise OnavError(
                    f"The data's {name} went through an encoder, and a VLM reads the text itself. "
                    f"Pack or encode without encoders.{name}."
                )
        for name in self.goal_images:
            if spec.streams[name].per == "step":
                raise OnavError(
                    f"A VLM reads the goal's image once, in its prompt, and {name} changes within "
                    "an episode. For goals in hindsight, set hindsight.goal to position."
                )
        named = [each for each in inputs if isinstance(each, str)]
        self.frames = sorted({name for name in named if name.rpartition("_")[2] == "rgb"})
        if not self.frames:
            raise OnavError("A VLM needs rgb, or another camera's colour, among policy.inputs.")

        points = goal_streams(spec.streams, "point")
        taken = ["goal", *self.texts, *self.goal_images, *self.frames, *points]
        self.state = [*(each for each in inputs if each not in taken), *points]
        self.encoded = [name for name in self.images if not spec.stream(name).is_image]

    @property
    def images(self) -> list[str]:
        return [*self.frames, *self.goal_images]

    def require_made_by(self, tower: Component) -> None:
        """Refuse tokens that a tower with these options would not give. None leaves one open."""
        for name in self.encoded:
            encoder = self._spec.encoders.get(name, {})
            made_by = import_class(encoder["class_path"], object) if encoder else object
            if not issubclass(made_by, VisionTower):
                raise OnavError(
                    f"A VLM reads {name} as frames, or as the tokens that `onav encode` makes with "
                    "onav.encoders.VisionTower. The data has other features. Pack with this recipe."
                )
            asked = {option: value for option, value in tower.items() if value is not None}
            found = {option: encoder[option] for option in asked}
            if found != asked:
                changes = list_differences(found, asked, "in the data", "in the policy")
                raise OnavError(
                    f"The tokens of {name} were made by another vision tower than the policy's. "
                    f"Give the policy and encoders.{name} the same model and options.{changes}"
                )

    def grids_of(self, names: Sequence[str], tower: Tower | None) -> list[Grid]:
        """Return the rows and columns of the tokens that each of these images becomes."""
        grids = []
        for name in names:
            first, second, _ = self._spec.stream(name).shape
            if tower and name not in self.encoded:
                grids.append(tower.grid_for(first, second))
            else:
                grids.append((first, second))
        return grids
