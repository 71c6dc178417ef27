"""A message's content: one text, or parts of text and images."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from ..util import checks

TEXT_KINDS = ("text", "refusal")
IMAGE_KINDS = ("image_url", "image", "image_pil", "input_image")  # OpenAI's, transformers', vLLM's
NO_IMAGES = "this model, as it is loaded, takes no images"


UNSEEN_IMAGE = "[An image that this model cannot see]"


def text_of(content: Any, images: "ImageParts | None" = None, is_result: bool = False) -> str:
    """A content as one text.

    An image in a tool's result gets a placeholder and no error, since the result stays in the
    history.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        checks.refuse("a message's content", "a string or a list of parts", content)
    return ("" if images else "\n").join(_text_of_part(part, images, is_result) for part in content)


def _text_of_part(part: Any, images: "ImageParts | None", is_result: bool) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else part
    if kind not in (*TEXT_KINDS, *IMAGE_KINDS) or not isinstance(part, Mapping):
        checks.refuse("the type of each content part", '"text", "refusal" or "image_url"', kind)
    if kind in TEXT_KINDS:
        return checks.text(f"a content part's {kind}", part.get(kind))
    if not images and is_result:
        return UNSEEN_IMAGE
    if not images:
        raise ValueError(f"a message has a part of type {kind}, but {NO_IMAGES}")
    image = next((part[key] for key in (*IMAGE_KINDS, "url") if key in part), None)
    return images.add(image.get("url") if isinstance(image, Mapping) else image)


class ImageParts:
    """Carries one conversation's images through a template, as marks that no user can write.

    The template writes a placeholder for each image, and a mark follows it. So a placeholder that
    somebody typed is never taken for an image.
    """

    def __init__(self, placeholder: str) -> None:
        self._placeholder, self._nonce = placeholder, secrets.token_hex(16)
        self._mark = re.compile(f"({self._nonce}-[0-9]+-)")
        self._images: dict[str, Any] = {}  # keyed by mark

    def add(self, image: Any) -> str:
        mark = f"{self._nonce}-{len(self._images)}-"
        self._images[mark] = image
        return mark

    def as_parts(self, text: str, always: bool) -> str | list[dict[str, str]]:
        """A content in the form that the template takes: parts if it has images or `always` is set,
        and otherwise the text.
        """
        if not always and not self._mark.search(text):
            return text
        parts = []
        for piece in filter(None, self._mark.split(text)):
            if piece in self._images:
                parts.append({"type": "image"})
            parts.append({"type": "text", "text": piece})
        return parts or [{"type": "text", "text": ""}]

    def find(self, rendered: str) -> tuple[str, dict[int, Any]]:
        """The prompt without marks, and its images, keyed by the index of each one's
        placeholder.
        """
        *pieces, last = self._mark.split(rendered)
        texts, marks, count, found = pieces[::2], pieces[1::2], 0, {}
        for text, mark in zip(texts, marks, strict=True):
            if self._placeholder in text:
                count += text.count(self._placeholder)
                found[count - 1] = self._images[mark]
        if len(found) < len(marks) or self._images.keys() - set(marks):
            raise ValueError(f"the chat template does not write {self._placeholder} for each image")
        return "".join(texts) + last, found
