"""Pictures, and tiny checkpoints that see them."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from .checkpoints import TINY, edit_json
from .families import BASE, CONFIGS, ROUTED, save_randomised

REAL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<image>", "<|image_pad|>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += ["<|vision_start|>", "<|vision_end|>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
GEMMA_SPECIAL = [*SPECIAL, "<start_of_image>", "<image_soft_token>", "<end_of_image>"]
ID = {token: 261 + index for index, token in enumerate(GEMMA_SPECIAL)}
QWENS = ("qwen3_5_vl", "qwen3_vl", "qwen3_vl_moe")
MARKERS = {
    "idefics3": "<image>",
    "gemma3_vl": "<start_of_image>",
    **dict.fromkeys(QWENS, "<|vision_start|><|image_pad|><|vision_end|>"),
}
# A tile has nine tokens, and a picture up to five tiles. Qwen's has from 4 to 30 tokens.
VISION = {
    "idefics3": {
        "model_type": "idefics3",
        "text_config": BASE | {"model_type": "llama"},
        "vision_config": {
            "hidden_size": 36,
            "intermediate_size": 50,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 18,
            "patch_size": 3,
        },
        "image_token_id": ID["<image>"],
        "pad_token_id": 0,
    },
    "qwen3_5_vl": {
        "model_type": "qwen3_5",
        "text_config": CONFIGS["qwen3_5"],
        "vision_config": {
            "hidden_size": 40,
            "intermediate_size": 50,
            "depth": 2,
            "num_heads": 2,
            "patch_size": 3,
            "out_hidden_size": BASE["hidden_size"],
            "num_position_embeddings": 25,
        },
        "image_token_id": ID["<|image_pad|>"],
        "vision_start_token_id": ID["<|vision_start|>"],
        "vision_end_token_id": ID["<|vision_end|>"],
    },
}
QWEN3_VL = VISION["qwen3_5_vl"] | {"model_type": "qwen3_vl"}
QWEN3_VL["vision_config"] = QWEN3_VL["vision_config"] | {
    "depth": 3,
    "deepstack_visual_indexes": [0, 2],
}
QWEN3_TEXT = BASE | {"num_hidden_layers": 3}
QWEN3_TEXT["rope_scaling"] = {"rope_type": "default", "mrope_section": [6, 3, 3]}
VISION |= {
    "qwen3_vl": QWEN3_VL | {"text_config": QWEN3_TEXT},
    "qwen3_vl_moe": QWEN3_VL | {"model_type": "qwen3_vl_moe", "text_config": QWEN3_TEXT | ROUTED},
    "gemma3_vl": {
        "model_type": "gemma3",
        "text_config": CONFIGS["gemma3"],
        "vision_config": VISION["idefics3"]["vision_config"] | {"vision_use_head": False},
        "mm_tokens_per_image": 9,
        "boi_token_index": ID["<start_of_image>"],
        "image_token_index": ID["<image_soft_token>"],
        "eoi_token_index": ID["<end_of_image>"],
    },
}
PREPROCESSORS = {
    "idefics3": {"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 18}},
    "gemma3_vl": {"size": {"height": 18, "width": 18}, "image_seq_length": 9},
    **{
        name: {"size": {"shortest_edge": 4 * 36, "longest_edge": 30 * 36}, "patch_size": 3}
        for name in QWENS
    },
}
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{{ MARKER if part.type == "image" else part.text }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def save_vision_family(folder, family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(**json.loads(json.dumps(VISION[family])))
    save_randomised(AutoModelForImageTextToText.from_config(config), folder)
    return save_vision_files(folder, family)


def save_vision_files(folder, family):
    tokenizer = Tokenizer.from_file(str(TINY / "ouro/tokenizer.json"))
    special = GEMMA_SPECIAL if family == "gemma3_vl" else SPECIAL
    tokenizer.add_special_tokens(special)
    assert all(tokenizer.token_to_id(token) == ID[token] for token in special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", repr(MARKERS[family])))
    edit_json(folder / "preprocessor_config.json", **PREPROCESSORS[family])
    return folder


def picture(width, height, seed=0):
    """Smooth colours, with some noise."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(smooth ^ random.integers(0, 16, smooth.shape, np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    contents = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(contents).decode()


def message(*parts, role="user"):
    """Strings are text, and anything else is an image."""
    content = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in parts
    ]
    return {"role": role, "content": content}


def seeing(family, *parts):
    """A prompt for `generate`."""
    text = "".join(x if isinstance(x, str) else MARKERS[family] for x in parts)
    images = [x for x in parts if not isinstance(x, str)]
    return {"prompt": text, "multi_modal_data": {"image": images}}
