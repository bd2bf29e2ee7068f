"""What onav_rim takes for granted and does not store."""

from pathlib import Path

import msgspec

from onav.encoders.perception import Perception
from onav.formats.inputs import Inputs
from onav.spec.streams import Stream
from onav.support.errors import OnavError
from onav.support.fingerprints import list_differences

PROTOCOL = "mp3d-2021"

MP3D_GOALS = (
    *("chair", "table", "picture", "cabinet", "cushion", "sofa", "bed", "chest_of_drawers"),
    *("plant", "sink", "toilet", "stool", "towel", "tv_monitor", "shower", "bathtub", "counter"),
    *("fireplace", "gym_equipment", "seating", "clothes"),
)
GOALS = (
    *MP3D_GOALS,
    *(
        "foodstuff",
        "stationery",
        "fruit",
        "plaything",
        "hand_tool",
        "game_equipment",
        "kitchenware",
    ),
)


def assumed_inputs(widths: dict[str, int], perception: Perception, source: Path) -> Inputs:
    """Inputs for features of these widths, made by those of the encoders that are known."""
    streams = {
        sensor: Stream("float16", (width,), "vector") for sensor, width in sorted(widths.items())
    }
    described = perception.describe(blocked_steps_removed=True)
    shared = streams.keys() & described.streams.keys()
    needed, made = ({s: each[s] for s in shared} for each in (streams, described.streams))
    if changes := list_differences(needed, made, f"in {source}", "from the encoders"):
        raise OnavError(f"These encoders cannot have made these features. Check --like.{changes}")
    encoders = {sensor: described.encoders[sensor] for sensor in sorted(shared)}
    return msgspec.structs.replace(
        described, stored_streams=streams, encoders=encoders, assumed=True, frames={}
    )
