"""The options of a `VLM` that its other options leave without effect."""

from collections.abc import Iterator

from onav.spec.effects import Idle
from onav.support.components import Component


def idle_vlm_options(options: Component) -> Iterator[Idle]:
    """Yield them, given the policy's options with their defaults."""
    if options["tune"] != "lora":
        for name, default in (("lora_rank", 16), ("lora_alpha", 32)):
            yield Idle(f"policy.{name}", "unless policy.tune is lora", ("policy.tune",), default)
        if options["action_head"] not in ("linear", "mlp"):
            causes = ("policy.tune", "policy.action_head")
            yield Idle("policy.dropout", "without adapters or a linear or mlp head", causes, 0)
    if options["action_head"] != "words" and not options["past_actions"]:
        causes = ("policy.action_head", "policy.past_actions")
        yield Idle("policy.action_words", "while actions are neither said nor shown", causes)
