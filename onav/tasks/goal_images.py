"""The sensor that shows a goal as an image."""

import numpy as np
from PIL import Image

from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor, State
from onav.spec.streams import Stream
from onav.support.errors import OnavError
from onav.tasks.task import goal_in


class GoalImage(Sensor):
    """The image that the simulator takes at the goal's `view`, resized to `width` by `height`."""

    def __init__(self, protocol: Protocol, width: int, height: int) -> None:
        super().__init__(protocol)
        self.stream = Stream("uint8", (height, width, 3), "color", "episode", goal="image")
        self._size = (width, height)

    def read(self, state: State) -> np.ndarray:
        view = goal_in(state).view
        if view is None or state.photograph is None:
            raise OnavError("only a simulator can take the goal's image. Pack the demonstrations")
        image = Image.fromarray(state.photograph(view))
        return np.array(image.resize(self._size, Image.Resampling.BILINEAR))
