"""Random episodes, read by a policy in each of its ways and by transformers alone."""

import numpy as np
import torch

from onav.acting.proposals import PolicyStep
from onav.data.collator import collate
from onav.data.pipeline import assemble
from onav.policies import VLM, PolicySpec
from onav.spec.streams import Stream, as_stream, as_text
from onav.tasks.task import GoalText

WORDS = ("stop", "forward", "left", "right", "up", "down")
PROMPT = "Find this: {goal}. Where next?"
COLOUR = Stream("uint8", (48, 64, 3), "color")
GOAL_IMAGE = Stream("uint8", (32, 32, 3), "color", "episode", goal="image")


def policy_of(model, streams=None, max_steps=40, **options):
    streams = {"rgb": COLOUR, "goal_text": GoalText.stream} | (streams or {})
    spec = PolicySpec(streams, ("instruction",), max_steps)
    return VLM(spec, model=str(model), **{"prompt": PROMPT, "tune": "language"} | options).eval()


def episode(policy, steps, goal="the chair by the door", seed=0):
    random = np.random.default_rng(seed)
    streams = {}
    for name, stream in policy.spec.streams.items():
        count = 1 if stream.per == "episode" else steps
        values = random.integers(256, size=(count, *stream.shape)).astype(stream.dtype)
        if stream.kind == "text":
            values = as_stream(goal, stream, (), "")[None]
        streams[name] = np.broadcast_to(values, (steps, *stream.shape))
    actions_before = np.append(-1, random.integers(6, size=steps - 1))
    gps = random.normal(size=(steps, 2))
    return assemble(streams, gps, np.zeros(steps), 0, actions_before) | {"index": np.arange(steps)}


def steps_of(episodes):
    return collate(episodes, [""] * len(episodes)).steps


@torch.no_grad()
def in_one_pass(policy, episodes):
    """The logits [T, 6] of each episode, as training computes them."""
    steps = steps_of(episodes)
    return policy.head.choose_actions(policy.head(policy(steps))).logits.split(steps.lengths)


@torch.no_grad()
def step_by_step(policy, episodes, lanes=2):
    """The same as acting computes them. A lane that is free takes the next episode, or waits."""
    advance = PolicyStep(policy, lanes, {})
    logits = [[] for _ in episodes]
    queue = list(range(len(episodes)))
    playing = {}
    while queue or playing:
        for lane in sorted(set(range(lanes)) - playing.keys())[: len(queue)]:
            playing[lane] = queue.pop(0)
            advance.clear(lane)
        rows = []
        for lane in range(lanes):
            number = playing.get(lane, 0)
            step = len(logits[number]) if lane in playing else 0
            rows.append({name: x[step : step + 1] for name, x in episodes[number].items()})
        proposed = advance(steps_of(rows), set(range(lanes)) - playing.keys())
        for lane, number in list(playing.items()):
            logits[number].append(proposed[lane, 0])
            if len(logits[number]) == len(episodes[number]["index"]):
                del playing[lane]
    return [torch.stack(each) for each in logits]


def conversation(shown, steps, prompt=PROMPT):
    """The messages that ask for the action of the last of so many steps, and their images."""
    image = {"type": "image"}
    goal_images = [shown["imagegoal"][0]] if "imagegoal" in shown else []
    text = {"type": "text", "text": prompt.format(goal=as_text(shown["goal_text"][0]))}
    messages = [{"role": "user", "content": [*[image] * len(goal_images), text, image]}]
    for action in shown["previous_action"][1:steps] - 1:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": WORDS[action]}]})
        messages.append({"role": "user", "content": [image]})
    return messages, [np.array(each) for each in (*goal_images, *shown["rgb"][:steps])]


@torch.no_grad()
def by_transformers(model, processor, shown, prompt=PROMPT):
    """The logits [T, 6] that the library gives for a conversation of its own at each step."""
    # SmolVLM's template puts a space before an answer, and Qwen's ends the line before it.
    space = "" if "qwen" in model.config.model_type else " "
    words = [processor.tokenizer.encode(space + word, add_special_tokens=False) for word in WORDS]
    logits = []
    for steps in range(1, len(shown["index"]) + 1):
        messages, images = conversation(shown, steps, prompt)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=[images], return_tensors="pt")
        logits.append(model(**inputs).logits[0, -1, [token for (token,) in words]])
    return torch.stack(logits)
