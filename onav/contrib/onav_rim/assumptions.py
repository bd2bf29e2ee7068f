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
_INSERTED_OBJECTS = (
    *("foodstuff", "stationery", "fruit", "plaything", "hand_tool", "game_equipment"),
    "kitchenware",
)
GOALS = MP3D_GOALS + _INSERTED_OBJECTS


def assumed_inputs(widths: dict[str, int], perception: Perception, source: Path) -> Inputs:
    """Describe features of these widths as made by whichever of their encoders are known."""
    streams = {sensor: Stream("float16", (widths[sensor],), "vector") for sensor in sorted(widths)}
    described = perception.describe(blocked_steps_removed=True)
    known = [sensor for sensor in streams if sensor in described.streams]
    needed = {sensor: streams[sensor] for sensor in known}
    made = {sensor: described.streams[sensor] for sensor in known}
    changes = list_differences(needed, made, f"in {source}", "from the encoders")
    if changes:
        raise OnavError(f"These encoders cannot have made these features. Check --like.{changes}")
    encoders = {sensor: described.encoders[sensor] for sensor in known}
    return msgspec.structs.replace(
        described, stored_streams=streams, encoders=encoders, assumed=True, frames={}
    )
