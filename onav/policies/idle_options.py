"""The options of a `Policy` that have no effect with the inputs that it has."""

from collections.abc import Iterator

from onav.policies.inputs.frames import FrameEncoder
from onav.policies.policy import Policy
from onav.spec.effects import Idle
from onav.spec.streams import POSE_STREAMS, is_frame_name
from onav.support.components import Component

WHAT_IS_READ = ("policy", "encoders", "sensors", "backbone", "transforms")
"""These settings decide which streams a policy reads, and through which modules."""


def idle_options(policy: Policy, options: Component) -> Iterator[Idle]:
    """Yield them, given the policy's options with their defaults."""
    has_pose_inputs = any(name in policy.reads for name in (*POSE_STREAMS, "trail"))
    if not (policy.reads_pose or has_pose_inputs or policy.recalls_pose):
        reason = "on a policy that reads no pose"
        yield Idle("policy.zero_pose", reason, WHAT_IS_READ, default=False)
    yield from _idle_widths(policy, options)


def _idle_widths(policy: Policy, options: Component) -> Iterator[Idle]:
    """Yield the widths that shape none of the modules that onav chose for the named streams."""
    named = [each for each in options.get("inputs", ()) if isinstance(each, str)]
    if not named:
        return  # A class with inputs of its own may use the options otherwise.
    used = set()
    for name in named:
        stream = policy.spec.stream(name)
        if stream.goal:
            continue
        if is_frame_name(name):
            used.add(f"{name.rpartition('_')[2]}_width")
        elif stream.is_image or stream.kind == "tokens":
            used.add("depth_width")
    for option, default in (("rgb_width", 256), ("depth_width", 128)):
        if options.get("join") == "sum":
            reason = "while policy.join is sum, which makes every part as wide as the policy"
            yield Idle(f"policy.{option}", reason, ("policy.join",), default)
        elif option not in used:
            reason = f"since policy.inputs names no {option.removesuffix('_width')} stream"
            yield Idle(f"policy.{option}", reason, WHAT_IS_READ, default)
    if not any(isinstance(part, FrameEncoder) for part in policy.tokens.inputs.values()):
        reason = "since no CNN of the policy reads stored frames"
        yield Idle("policy.frame_channels", reason, WHAT_IS_READ, default=(32, 64))
