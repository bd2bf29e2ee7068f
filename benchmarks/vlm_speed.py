"""A VLM's training beside a plain transformers loop: python -m benchmarks.vlm_speed OUT

Both tune SmolVLM-256M with the same adapters, in float32, on the frames of templated instructions.
The plain loop takes one decision at a time with 8 frames, as most published trainers do.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import onav
from benchmarks.measure import hardware
from onav.formats.dataset import Dataset
from onav.spec.streams import as_text

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FRAME_TOKENS = 4
PIXELS = 128
HISTORY = 8
PROMPT = "You are a robot indoors. Answer each view with your next action. Goal: {goal}"
WORDS = (" stop", " forward", " left", " right")
UPDATES = 4
"""The first warms up, and is not counted."""
SAMPLES_AN_UPDATE = 8
EPISODES_AN_UPDATE = 2
HERE = onav.Runtime(sim="builtin", workers=0)
POLICY = {
    "class_path": "onav.policies.VLM",
    "model": MODEL,
    "prompt": PROMPT,
    "frame_tokens": FRAME_TOKENS,
    "window": HISTORY,
}


def write_recipe(out: Path) -> Path:
    """Episodes get 400 steps, so that their turns fit the model's 8,192 positions."""
    (out / "protocol.yaml").write_text("base: houses-vln\nmax_steps: 400\n")
    recipe = {
        "protocol": "protocol.yaml",
        "encoders": {},
        "frames": {"rgb": {}},
        "policy": POLICY,
        "batch_size": EPISODES_AN_UPDATE,
        "schedule": {"steps": UPDATES, "decay": "none"},
    }
    (out / "recipe.yaml").write_text(json.dumps(recipe))
    return out / "recipe.yaml"


def make_frames(out: Path, recipe: Path) -> Path:
    houses = out / "houses"
    onav.make_houses(houses, train=2, val=0, episodes_per_house=UPDATES, task="vln")
    onav.pack(houses / "train", houses / "scenes", out / "frames", config=recipe, runtime=HERE)
    return out / "frames"


def plain_loop(frames: Path) -> float:
    """Return its decisions a second. It computes logits only for the answer, as onav does."""
    sizes = {"max_image_size": {"longest_edge": PIXELS}, "image_seq_len": FRAME_TOKENS}
    processor = transformers.AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, do_resize=False, padding_side="left", **sizes
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    model = peft.get_peft_model(model, adapters).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    answers = torch.tensor([processor.tokenizer.encode(word)[0] for word in WORDS])

    dataset = Dataset(frames)
    demonstrations = [dataset.read(entry) for entry in dataset.entries]
    videos = [np.asarray(each["rgb"]) for each in demonstrations]
    random = np.random.default_rng(0)
    seconds = []
    for _ in range(UPDATES):
        began = time.perf_counter()
        texts, images, labels = [], [], []
        for number in random.integers(len(videos), size=SAMPLES_AN_UPDATE):
            step = random.integers(len(videos[number]))
            images.append(list(videos[number][np.linspace(0, step, HISTORY).astype(int)]))
            goal = as_text(demonstrations[number]["goal_text"][0])
            content = [{"type": "text", "text": PROMPT.format(goal=goal)}]
            messages = [{"role": "user", "content": content + [{"type": "image"}] * HISTORY}]
            texts.append(processor.apply_chat_template(messages, add_generation_prompt=True))
            labels.append(int(demonstrations[number]["labels"][step]))
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        logits = model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, answers[labels]).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return SAMPLES_AN_UPDATE * (UPDATES - 1) / sum(seconds[1:])


def with_onav(recipe: Path, data: Path, run: Path, layout: str) -> float:
    onav.train(recipe, data, run, overrides={"policy.layout": layout}, devices=1)
    _, *lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return sum(line["demo_steps"] for line in lines) / sum(line["seconds"] for line in lines)


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    recipe = write_recipe(out)
    frames = make_frames(out, recipe)
    tower = {"class_path": "onav.encoders.VisionTower", "model": MODEL}
    ahead = {"encoders.rgb": tower | {"frame_tokens": FRAME_TOKENS}, "frames.rgb": None}
    onav.encode(frames, out / "tokens", config=recipe, overrides=ahead, runtime=HERE)

    lengths = [entry.steps for entry in Dataset(frames).entries]
    print(f"{hardware()}. Episodes have {np.mean(lengths):.0f} steps on average.")
    plain = plain_loop(frames)
    print(f"The plain loop: {plain:.2f} decisions a second")
    for data in ("frames", "tokens"):
        for layout in ("turns", "compact"):
            rate = with_onav(recipe, out / data, out / f"{layout} on {data}", layout)
            print(f"onav, {layout}, on {data}: {rate:.2f}, {rate / plain:.1f} times as many")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
