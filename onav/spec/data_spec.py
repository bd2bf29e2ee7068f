"""What transforms and losses are told about the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onav.spec.protocol import Protocol
from onav.spec.streams import Stream
from onav.support.components import Component


@dataclass(frozen=True)
class DataSpec:
    """What a transform or a loss is told about the data.

    Args:
        protocol: The body, the cameras and the rules.
        streams: The streams by name. A transform also sees those that earlier transforms add.
        categories: A loss gets the goal categories of the dataset. A transform gets those that the
            stream `goal` counts.
        mirrors: The sensors' and the losses' `mirrored` by stream, with `augmentation.mirror`.
        encoders: The options of the encoder that made each stream. Only a transform gets them.
    """

    protocol: Protocol
    streams: Mapping[str, Stream]
    categories: tuple[str, ...] = ()
    mirrors: Mapping[str, Callable[[np.ndarray], np.ndarray]] | None = None
    encoders: Mapping[str, Component] = field(default_factory=dict)
