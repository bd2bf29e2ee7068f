"""A pretrained vision-language model as a policy."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch, Steps
from onav.encoders.vlm.base_model import BaseModel, Parts
from onav.encoders.vlm.files import pinned
from onav.encoders.vlm.tower import Tower
from onav.policies.base import Losses, Memory, Proposal
from onav.policies.heads.head import Head, classifier
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import Input, Tokens, streams_among
from onav.policies.vlm.attention import attend_within_episodes
from onav.policies.vlm.chat import Chat
from onav.policies.vlm.layout import GOAL, Layout, Style
from onav.policies.vlm.reader import Blocks, Prompt, Reader
from onav.policies.vlm.streams import Streams
from onav.policies.vlm.tuning import Tune, add_lora, freeze, store_only_what_learns
from onav.policies.vlm.words import ActionWords, words_of
from onav.policies.with_head import PolicyWithHead
from onav.spec.streams import KNOWN_GOALS, as_text
from onav.support import limits
from onav.support.components import Component, build, options_of_method
from onav.support.errors import OnavError
from onav.support.settings import Fraction, PositiveInt

_USUAL_PROMPT = "You are a robot indoors. Answer each view with your next action. Goal: {goal}"
_FEWEST_PROMPT_TOKENS = 512
"""A model must have room for a prompt of this length, unless `max_prompt_tokens` is set."""
_DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}


class VLM(PolicyWithHead):
    """A vision-language model that reads a prompt with the goal, and then each step in turn.

    Only the weights that learn are stored. The others come from the base model's files.

    Args:
        spec: What the policy takes from its data.
        model: The base model's name on the Hugging Face Hub, or its folder.
        revision: Its branch, tag or commit.
        commit: onav fills in the commit that the revision was at first.
        digest: onav fills it in from the model's files, and refuses them if they change.
        inputs: Names of streams, or input modules. Colour frames go through the vision tower, and
            an embedding of all else is added to their tokens. The goal is always read.
        prompt: The text that begins an episode. The goal takes the place of `{goal}`.
        max_prompt_tokens: The longest prompt that is taken, with its goal. By default it is all
            that the model's positions leave beside an episode's steps, up to 8,192.
        layout: With `turns`, each step is a turn in the model's chat template. With `compact`, the
            steps' frames and actions follow the prompt with no other token.
        frame_tokens: The number of tokens for each frame. By default it is the model's own.
        window: A step sees the prompt and so many recent steps, with itself. By default it is all.
        past_actions: Whether the sequence holds the actions that were taken.
        layers: How many of the language model's first layers are kept. By default all are.
        vision_layers: How many of the vision tower's first layers are kept. By default all are.
        action_head: `words`, `linear`, `mlp`, or a `Head` as `{class_path, ...options}`.
        action_words: Other words than stop, forward, left, right, up and down, by the action's
            name, as in `{MOVE_FORWARD: go}`. Each must be one token.
        tune: What learns of the base model: `lora` adapters in the language model, the whole
            `language` model, or `all` with the vision tower.
        keep_frozen: Patterns of the names of weights that do not learn all the same.
        lora_rank: The rank of the adapters.
        lora_alpha: An adapter's output is scaled by this over its rank.
        dropout: The dropout rate before the adapters, and before a `linear` or `mlp` head.
        dtype: The type of the frozen weights and of the cache. With `bf16` it computes in that too.
    """

    recurrent = False
    word_tokens: Tensor

    def __init__(
        self,
        spec: PolicySpec,
        *,
        model: str,
        revision: str | None = None,
        commit: str | None = None,
        digest: str | None = None,
        inputs: tuple[Input, ...] = ("rgb",),
        prompt: str = _USUAL_PROMPT,
        max_prompt_tokens: PositiveInt | None = None,
        layout: Style = "turns",
        frame_tokens: PositiveInt | None = None,
        window: PositiveInt | None = None,
        past_actions: bool = True,
        layers: PositiveInt | None = None,
        vision_layers: PositiveInt | None = None,
        action_head: Literal["words", "linear", "mlp"] | Component = "words",
        action_words: dict[str, str] | None = None,
        tune: Tune = "lora",
        keep_frozen: tuple[str, ...] = (),
        lora_rank: PositiveInt = 16,
        lora_alpha: PositiveInt = 32,
        dropout: Fraction = 0.0,
        dtype: Literal["float32", "bf16"] = "float32",
    ) -> None:
        super().__init__(spec)
        if GOAL not in prompt:
            raise OnavError(f"policy.prompt must hold {GOAL}, where the goal goes.")
        limits.TEXT_TOKENS.check(max_prompt_tokens or 0, "policy.max_prompt_tokens")
        limits.TEXT_TOKENS.check(frame_tokens or 0, "policy.frame_tokens")
        limits.LAYER_WIDTH.check(lora_rank, "policy.lora_rank")
        self.streams = Streams(spec, inputs)
        self.base = BaseModel(model, commit or revision, digest, frame_tokens)
        self.streams.require_made_by(
            {"digest": digest, "frame_tokens": frame_tokens, "vision_layers": vision_layers}
        )
        chat = Chat(self.base)
        self._dtype = _DTYPES[dtype]
        self._shows_actions = past_actions

        parts = self._load_base(layers, vision_layers, tune)
        if tune == "lora":
            add_lora(self.language_model, lora_rank, lora_alpha, dropout)

        width = parts.vocabulary.in_features
        self.state = _state_embedding(spec, width, self.streams.state)
        state_reads = self.state.reads if self.state else ()
        self.reads = tuple(dict.fromkeys([*self.streams.images, *self.streams.texts, *state_reads]))

        word_tokens = chat.action_tokens(words_of(action_words or {}))
        self.register_buffer("word_tokens", torch.tensor(word_tokens), persistent=False)
        if action_head == "words":
            self._set_head(ActionWords(spec, parts.vocabulary, word_tokens))
        elif isinstance(action_head, str):
            self._set_head(classifier(spec, width, dropout, has_hidden_layer=action_head == "mlp"))
        else:
            self._set_head(build(action_head, Head, spec, width))

        freeze(self, parts, keep_frozen)
        store_only_what_learns(self, parts, self._dtype)
        self.train()

        self._layout = Layout(
            chat,
            self.base.family.position_axes,
            style=layout,
            prompt=prompt,
            max_prompt_tokens=max_prompt_tokens or limits.TEXT_TOKENS.most,
            goal_grids=self.streams.grids_of(self.streams.goal_images, self.vision),
            frame_grids=self.streams.grids_of(self.streams.frames, self.vision),
            shows_actions=past_actions,
        )
        room = self._room_for_text(max_prompt_tokens or _FEWEST_PROMPT_TOKENS)
        self._layout.max_prompt_tokens = min(self._layout.max_prompt_tokens, room)
        window = min(window or spec.max_steps, spec.max_steps)
        self._reader = Reader(self.language_model, self.base.family, self._layout, window)

    def _load_base(self, layers: int | None, vision_layers: int | None, tune: Tune) -> Parts:
        """Take on the language model, and the tower unless the data holds all its tokens."""
        if tune == "all" and self.streams.encoded:
            raise OnavError(
                "policy.tune is all, and the data holds the frozen vision tower's tokens. Train on "
                "frames, or set policy.tune to language."
            )
        needs_tower = len(self.streams.encoded) < len(self.streams.images)
        dtype = self._dtype if tune == "lora" else torch.float32
        model = self.base.load(layers, vision_layers if needs_tower else 1, dtype)
        parts = self.base.taken_apart(model)
        parts.tower.requires_grad_(tune == "all")
        parts.vocabulary.requires_grad_(tune != "lora")
        attend_within_episodes(parts.language_model)
        self.language_model = parts.language_model
        self.vision = Tower(self.base, parts.tower) if needs_tower else None
        return parts

    def _room_for_text(self, fewest: int) -> int:
        """Return the tokens that the longest episode leaves for a prompt, unless under `fewest`."""
        needed = self._layout.positions_for(fewest, self.spec.max_steps)
        available: int = self.language_model.config.max_position_embeddings
        if needed > available:
            raise OnavError(
                f"An episode can take {needed:,} positions, and {self.base.name} has "
                f"{available:,}: {self._layout.prompt_span(fewest):,} for the prompt, and "
                f"{self._layout.block.span:,} for each of the protocol's {self.spec.max_steps:,} "
                "steps. Lower policy.frame_tokens or policy.max_prompt_tokens, or set "
                "policy.layout to compact. A window does not help, since positions go on counting."
            )
        return fewest + available - needed

    def forward(self, steps: Steps) -> Tensor:
        """Return the features [N, D] from which the action of each real step is chosen.

        Args:
            steps: B episodes from their start.
        """
        with self._autocast(steps):
            prompts = self._prompts(steps, range(len(steps.lengths)))
            return self._reader.whole(prompts, self._blocks(steps), steps.lengths)

    def compute_loss(self, batch: Batch, memory: Memory) -> Losses:
        with self._autocast(batch.steps):
            return self._losses_of_head(self._predictions_of_head(self(batch.steps)), batch)

    def initial_memory(self, rows: int) -> Memory:
        return self._reader.empty_memory(rows, self._dtype)

    def choose_actions(self, steps: Steps, memory: Memory, **options: Any) -> Proposal:
        numbers = steps.index[:, 0].tolist()
        with self._autocast(steps):
            blocks = self._blocks(steps)
            for row in (row for row, number in enumerate(numbers) if number == 0):
                (prompt,) = self._prompts(steps, [row])
                self._reader.begin(row, prompt, blocks.frames.shape[-1], memory)
            features = self._reader.append(blocks, numbers, memory)
            proposal = self._proposal_of_head(self._predictions_of_head(features), steps, options)
        return proposal._replace(memory=memory)

    def action_logits(self, steps: Steps, memory: Memory) -> Proposal:
        with self._autocast(steps):
            predictions = self._predictions_of_head(self(steps))
            return self._proposal_of_head(predictions, steps, self.acting_options({}))

    def _autocast(self, steps: Steps) -> torch.autocast:
        device = steps.index.device.type
        is_on = self._dtype == torch.bfloat16 or torch.is_autocast_enabled(device)
        # A cache would hold a rounded copy of every weight, each of which is used only once.
        return torch.autocast(device, torch.bfloat16, enabled=is_on, cache_enabled=False)

    def _prompts(self, steps: Steps, rows: Sequence[int]) -> list[Prompt]:
        firsts = {name: steps.streams[name][list(rows), 0] for name in self.streams.goal_images}
        image_tokens = self._image_tokens(firsts) if firsts else [None] * len(rows)
        texts = [steps.streams[name][:, 0].cpu().numpy() for name in self.streams.texts]
        goals = ["\n".join(filter(None, (as_text(text[row]) for text in texts))) for row in rows]
        return [Prompt(*pair) for pair in zip(goals, image_tokens, strict=True)]

    def _blocks(self, steps: Steps) -> Blocks:
        frames = self._image_tokens({name: steps.packed(name) for name in self.streams.frames})
        if self.state:
            state, _ = self.state(steps)
            frames = _with_state(frames, state)
        if not self._shows_actions:
            return Blocks(frames, None)
        # An episode's first step has no action before it, and no token sees the one put there.
        return Blocks(frames, self.word_tokens[steps.packed("previous_action") - 1])

    def _image_tokens(self, images: Mapping[str, Tensor]) -> Tensor:
        """Return [N, K, F] for N images of each stream, which are frames or tokens already."""
        tokens = []
        for name, values in images.items():
            if self.vision and name not in self.streams.encoded:
                values = self.vision(values)
            tokens.append(values.flatten(1, 2).float())
        return torch.cat(tokens, dim=1)

    def check_texts(self, texts: Collection[str]) -> None:
        for text in texts:
            self._layout.prompt_tokens(text)

    def acting_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return options_of_method(self.head, "choose_actions", given)

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The groups are `vision`, `language`, `inputs` and `head`."""
        language = list(self.language_model.parameters())
        tied = set(language)
        return {
            "vision": list(self.vision.parameters()) if self.vision else [],
            "language": language,
            "inputs": list(self.state.parameters()) if self.state else [],
            "head": [weight for weight in self.head.parameters() if weight not in tied],
        }

    def separable_layers(self) -> Sequence[nn.Module]:
        layers = list(self.language_model.layers)
        return [self.vision, *layers] if self.vision else layers

    @classmethod
    def streams_named(cls, options: Component) -> set[str]:
        return streams_among(options["inputs"]) | set(KNOWN_GOALS)

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        return pinned(options, earlier)


def _state_embedding(spec: PolicySpec, width: int, inputs: Sequence[Input]) -> Tokens | None:
    """Return what embeds all the inputs that the base model has no way to read."""
    if not inputs:
        return None
    widths = {"rgb": 256, "depth": 128}
    return Tokens(spec, width, inputs, "project", widths, (32, 64), "none", dropout=0)


def _with_state(frames: Tensor, state: Tensor) -> Tensor:
    """Add states [N, D] to tokens [N, K, F] at the tokens' scale, which varies with the model."""
    width = state.shape[-1]
    scale = frames[..., :width].detach().square().mean(-1, keepdim=True).sqrt()
    return frames + F.pad(scale * state[:, None], (0, frames.shape[-1] - width))
