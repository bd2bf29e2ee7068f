"""How near predicted waypoints come to the true ones, in sums that add up over any partition."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onav.policies.accuracy import StepMetric

_SHORTEST_WITH_DIRECTION = 0.01
"""A true waypoint that is nearer than so many metres lies in no direction."""
_SHARES = (
    "waypoint_error",
    "straight_on_waypoint_error",
    "direction_agreement",
    "straight_on_direction_agreement",
    "heading_error",
    "stop_recall",
    "stop_precision",
)


class WaypointScores(StepMetric):
    """Means over the known waypoints, beside those of going straight on at the mean speed."""

    size = 2 * len(_SHARES)

    @staticmethod
    def guesses(path: Tensor, is_stop: Tensor, mean_move: Tensor) -> Tensor:
        """Return [N, K, 5]: a waypoint, whether the step stops, and the metres of straight on."""
        straight = mean_move.expand(path.shape[:2]).cumsum(1)
        stop = is_stop[:, None].expand_as(straight).to(path.dtype)
        return torch.cat([path, stop[..., None], straight[..., None]], dim=2)

    def tally(self, guesses: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Return a sum and a count for each score."""
        places, headings, stop, ahead = guesses.split([2, 1, 1, 1], dim=2)
        straight = F.pad(ahead, (0, 1))
        true_places, true_headings = targets["waypoints"].split([2, 1], dim=2)
        is_known = targets["is_known"]
        has_direction = is_known & (true_places.norm(dim=2) > _SHORTEST_WITH_DIRECTION)
        stops = stop[:, 0, 0] > 0
        should_stop = targets["stops"][:, 0] > 0
        scored = [
            ((places - true_places).norm(dim=2), is_known),
            ((straight - true_places).norm(dim=2), is_known),
            (F.cosine_similarity(places, true_places, dim=2), has_direction),
            (F.cosine_similarity(straight, true_places, dim=2), has_direction),
            ((headings - true_headings)[..., 0].abs(), is_known),
            (stops, should_stop),
            (should_stop, stops),
        ]
        sums = [each.sum().float() for values, mask in scored for each in (values * mask, mask)]
        return torch.stack(sums)

    def scores(self, tally: Sequence[float]) -> dict[str, Any]:
        triples = zip(_SHARES, tally[::2], tally[1::2], strict=True)
        return {name: total / count for name, total, count in triples if count}
