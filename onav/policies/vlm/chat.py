"""What a model's own chat template and tokenizer make of a conversation about frames."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from onav.encoders.vlm.base_model import BaseModel
from onav.spec.actions import Action
from onav.support.errors import OnavError

_PLACEHOLDER = "PROMPT"
_ONE_TOKEN = "A"
"""Every tokenizer has one token for this answer."""


class _Exchange(NamedTuple):
    """The tokens around the two images of a conversation: ask, answer, and ask again."""

    before: list[int]
    between: list[int]
    after: list[int]


class Chat:
    """The fixed pieces of a conversation, which are learned from samples of it.

    Attributes:
        image_opening: The tokens that come before each image's.
        image_closing: The tokens that come after them.
        asking: The tokens that end the user's turn and begin the answer.
        resuming: The tokens that end an answer and begin the user's next turn.
    """

    def __init__(self, base: BaseModel) -> None:
        self._name = base.name
        self._processor = base.processor
        self._tokenizer = base.processor.tokenizer
        self._image_token: int = base.processor.image_token_id
        self._marks = base.family.marks_before_image
        self._plain = _without_added_tokens(self._tokenizer)

        sample = self._exchange(_ONE_TOKEN)
        self.asking = sample.after
        self.resuming = sample.between[len(self.asking) + 1 :]
        if sample.between[: len(self.asking)] != self.asking:
            raise OnavError(
                f"{base.name} cannot be a policy: its chat template rewrites earlier turns, so an "
                "episode would not be one growing sequence. Name its version for instructions."
            )
        ids = self._tokens_of([_turn("user", _IMAGE)])
        place = ids.index(self._image_token)
        self.image_opening = ids[place - self._marks : place]
        self.image_closing = ids[place + 1 : place + 2]

    def _tokens_of(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        """Return the tokens with which an answer is asked for. Each image has only one."""
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        count = sum(part == _IMAGE for message in messages for part in message["content"])
        images = [np.zeros((64, 64, 3), np.uint8)] * count
        inputs = self._processor(text=[text], images=[images], add_special_tokens=False)
        ids: list[int] = []
        for token, run in groupby(map(int, inputs["input_ids"][0])):
            ids += [token] if token == self._image_token else run
        return ids

    def _exchange(self, answer: str) -> _Exchange:
        ids = self._tokens_of(
            [
                _turn("user", _text(_PLACEHOLDER), _IMAGE),
                _turn("assistant", _text(answer)),
                _turn("user", _IMAGE),
            ]
        )
        first, second = (place for place, token in enumerate(ids) if token == self._image_token)
        return _Exchange(
            ids[: first - self._marks], ids[first + 2 : second - self._marks], ids[second + 2 :]
        )

    def opening(self, images: int) -> tuple[list[int], str]:
        """Return how a conversation begins whose first turn has so many images and then a prompt.

        That is the tokens before the first image, and any text that the template puts directly
        before the prompt. The two must be tokenized together.
        """
        content = [*[_IMAGE] * images, _text(_PLACEHOLDER), _IMAGE]
        ids = self._tokens_of([_turn("user", *content)])
        ids = ids[: ids.index(self._image_token) - self._marks]
        if images:
            return ids, ""
        special = self._tokenizer.added_tokens_decoder
        start = 1 + max((place for place, token in enumerate(ids) if token in special), default=-1)
        return ids[:start], self._plain.decode(ids[start:]).removesuffix(_PLACEHOLDER)

    def plain_tokens(self, text: str) -> list[int]:
        """Return the tokens of text that stays text, even where it spells a special token."""
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        return ids

    def action_tokens(self, words: Mapping[Action, str]) -> list[int]:
        """Return the one token by which the model answers with each action."""
        tokens: list[int] = []
        for action, word in words.items():
            token = self._token_of_answer(action, word)
            if token in tokens:
                other = list(words)[tokens.index(token)]
                raise OnavError(
                    f"policy.action_words gives {other.name} and {action.name} the same token, "
                    f"{word!r}, so an answer would be ambiguous. Give each a word of its own."
                )
            tokens.append(token)
        return tokens

    def _token_of_answer(self, action: Action, word: str) -> int:
        answer: list[int] = []
        is_special = any(special in word for special in self._tokenizer.get_added_vocab())
        if word.strip() and not is_special:
            between = self._exchange(word).between
            answer = between[len(self.asking) : len(between) - len(self.resuming)]
            if answer and between == [*self.asking, *answer[:1], *self.resuming]:
                return answer[0]
        pieces = [self._plain.decode([token]) for token in answer or self.plain_tokens(word)]
        raise OnavError(
            f"policy.action_words.{action.name} is {word!r}, which the tokenizer of {self._name} "
            f"splits into {pieces}. An action is chosen by one token, so that would be ambiguous. "
            "Choose a word that is one token, such as a common one in lower case."
        )


_IMAGE = {"type": "image"}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _turn(role: str, *content: dict[str, str]) -> dict[str, Any]:
    return {"role": role, "content": list(content)}


def _without_added_tokens(tokenizer: Any) -> Any:
    """Return a tokenizer with the same vocabulary, which finds no special token in any text."""
    from tokenizers import Tokenizer

    whole = tokenizer.backend_tokenizer
    plain = Tokenizer(whole.model)
    plain.normalizer = whole.normalizer
    plain.pre_tokenizer = whole.pre_tokenizer
    plain.decoder = whole.decoder
    return plain
