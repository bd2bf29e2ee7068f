"""Reading the demonstration of an episode, as Habitat-Web or habitat-lab writes it."""

import msgspec
import numpy as np

from onav.spec.actions import Action, action_code
from onav.spec.episode import MAX_DEMONSTRATION_STEPS, Demonstration
from onav.tasks import file_schema as schema
from onav.tasks.raw_file import decode


def read_shortest_path(episode: msgspec.Raw) -> Demonstration | None:
    paths = decode(episode, schema.ShortestPaths).shortest_paths
    if not paths:
        return None
    written = [item.action if isinstance(item, schema.PathPoint) else item for item in paths[0]]
    actions = action_codes("shortest_paths", written)
    return up_to_stop(actions, actions, None)


def read_replay(episode: msgspec.Raw) -> Demonstration | None:
    recorded = decode(episode, schema.RecordedSteps)
    if not recorded.reference_replay:
        return None
    placeholder, *steps = recorded.reference_replay
    if action_codes("reference_replay", [placeholder.action])[0] != Action.STOP:
        raise ValueError(
            f"reference_replay[0].action is {placeholder.action!r}, but Habitat-Web's format "
            "begins with a placeholder STOP. If this is the first action, put a STOP before it"
        )
    actions = action_codes("reference_replay", [step.action for step in steps])
    written_labels = [step.action if step.label is None else step.label for step in steps]
    labels = action_codes("reference_replay", written_labels)
    return up_to_stop(actions, labels, _poses_of(steps), recorded.onav_relabelled)


def _poses_of(steps: list[schema.Step]) -> np.ndarray | None:
    """Return the position and rotation [T, 7] after each step, if every step has them."""
    states = (step.agent_state for step in steps if step.agent_state)
    rows = [
        state.position + state.rotation for state in states if state.position and state.rotation
    ]
    if not steps or len(rows) < len(steps):
        return None
    return np.array(rows)


def action_codes(field: str, written: list[schema.WrittenAction]) -> np.ndarray:
    """Return int8 [T] for the actions that are written in `field`."""
    if len(written) > MAX_DEMONSTRATION_STEPS:
        raise ValueError(
            f"{field} has {len(written):,} steps, over the limit of {MAX_DEMONSTRATION_STEPS:,}"
        )
    try:
        # Habitat writes the STOP that ends a path as null.
        return np.array([0 if item is None else action_code(item) for item in written], np.int8)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def up_to_stop(
    actions: np.ndarray, labels: np.ndarray, poses: np.ndarray | None, is_relabelled: bool = False
) -> Demonstration:
    """Return the demonstration that ends with the first STOP among `actions`, if there is one."""
    end = len(actions)
    stops = np.flatnonzero(actions == Action.STOP)
    if len(stops):
        end = int(stops[0]) + 1
    if poses is not None:
        poses = poses[:end]
    return Demonstration(actions[:end], labels[:end], poses, len(actions) - end, is_relabelled)
