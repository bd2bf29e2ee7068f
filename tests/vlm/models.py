"""Small models with random weights, saved as the Hub holds real ones."""

import json

import tokenizers
import torch
import transformers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_WORDS = "stop forward left right up down go A user assistant system User Assistant the chair"

_QWEN_TOKENS = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>",
    "<|image_pad|>", "<|video_pad|>",
]  # fmt: skip
_QWEN_SYSTEM = "<|im_start|>system\nBe of help.<|im_end|>\n"
_QWEN_TURNS = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMOL_TOKENS = [
    "<|endoftext|>", "<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>",
    "<end_of_utterance>", "<video>",
]  # fmt: skip
_SMOL_TURNS = (
    "<|im_start|>{% for turn in messages %}{{ turn.role.title() }}:"
    "{{ ' ' if turn.content[0].type == 'text' }}{% for part in turn.content %}"
    "{{ part.text or '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16_384,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def _tokenizer(kind, special):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([*_WORDS.split(), f" {_WORDS}"], min_frequency=1, show_progress=False)
    learned = json.loads(bpe.to_str())["model"]
    tokenizer = kind(vocab=learned["vocab"], merges=list(map(tuple, learned["merges"])))
    tokenizer.add_special_tokens({"pad_token": special[0], "extra_special_tokens": special[1:]})
    tokenizer.add_tokens(["<tool_call>"])  # It is not marked as special, and is found all the same.
    return tokenizer


def _smol(family):
    tokenizer = _tokenizer(transformers.GPT2Tokenizer, _SMOL_TOKENS)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision | {"num_attention_heads": 2, "patch_size": 8, "image_size": 48},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    options = {"tokenizer": tokenizer, "chat_template": _SMOL_TURNS}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor()
        return config, transformers.Idefics3Processor(images, **options)
    images = transformers.SmolVLMImageProcessor()
    videos = transformers.SmolVLMVideoProcessor()
    return config, transformers.SmolVLMProcessor(images, video_processor=videos, **options)


def _qwen(family):
    tokenizer = _tokenizer(transformers.Qwen2Tokenizer, _QWEN_TOKENS)
    rotation = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = _TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rotation}
    vision = {"depth": 3, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 16, "hidden_size": 32}
    else:
        vision |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 32, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        text |= {"head_dim": 8}
        vision |= {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 16}
    ids = tokenizer.convert_tokens_to_ids
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=vision,
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
        tie_word_embeddings=family == "qwen3_vl",
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=8)
    if family == "qwen3_vl":
        videos = transformers.Qwen3VLVideoProcessor()
        return config, transformers.Qwen3VLProcessor(images, tokenizer, videos, _QWEN_TURNS)
    kind = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}[family]
    videos = transformers.Qwen2VLVideoProcessor()
    template = _QWEN_SYSTEM + _QWEN_TURNS
    return config, getattr(transformers, kind)(images, tokenizer, videos, template)


def save_model(folder, family, seed=0):
    config, processor = _qwen(family) if family.startswith("qwen") else _smol(family)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def small_vlm(folder, **options):
    """Settings of `tiny-vlm` for one of these models."""
    policy = {"model": str(folder), "layers": None, "vision_layers": None, "frame_tokens": 4}
    return {f"policy.{name}": value for name, value in (policy | options).items()}
