"""Expands a prompt's image placeholders into tokens and tiles."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..config import EngineConfig
from ..media.pictures import MAX_PIXELS_IN_PROMPT, Picture, UndecodedImage
from ..media.tilers import Tiler
from ..scheduling.cache.keys import key_root
from ..scheduling.sequence import Tile
from ..text.tokenizer import Tokenizer
from ..util.errors import naming, too_long
from .checked import CheckedPrompt


class ImageIntake:
    def __init__(
        self, tiler: Tiler, tokenizer: Tokenizer, config: EngineConfig, max_model_len: int
    ) -> None:
        self._tiler, self._tokenizer, self._config = tiler, tokenizer, config
        self._max_model_len, self.placeholder = max_model_len, tiler.placeholder
        self._row_token = tiler.row_token or tiler.placeholder
        self._marker = tokenizer.library.token_to_id(tiler.placeholder)
        self._token = tokenizer.library.token_to_id(self._row_token)

    def place(
        self, prompt: CheckedPrompt, images: list[Any] | Mapping[int, Any]
    ) -> tuple[list[int], tuple[Tile, ...]]:
        """Expand the placeholders, and return the tokens and the images' tiles.

        If `images` is a mapping, its keys say which placeholders stand for images. If it is a list,
        all of them do, unless they are already expanded, as in an earlier output's
        `prompt_token_ids`.
        """
        tokens = prompt.tokens
        places = _places_of(self._marker, tokens)
        if isinstance(images, Mapping):
            places = [place for nth, place in enumerate(places) if nth in images]
            images = list(images.values())
        elif self._token in tokens:
            places = _places_of(self._token, tokens)
        pictures = self._decode(images)
        expansions = [self._expansion(picture) for picture in pictures]
        if len(places) == len(pictures) and all(tokens[x] == self._marker for x in places):
            tokens, starts = self._expand(tokens, places, expansions)
        else:
            starts = self._find(tokens, places, expansions)
        tiles: list[Tile] = []
        for picture, expansion, start in zip(pictures, expansions, starts, strict=True):
            token_places = [start + place for place in _places_of(self._token, expansion)]
            tiles += self._tiles(picture, token_places, prompt)
        return tokens, tuple(tiles)

    def _decode(self, images: list[Any]) -> list[Picture]:
        """Decode the images. Every limit is first checked from the headers."""
        if len(images) > (most := self._config.max_images):
            raise ValueError(
                f"the prompt has {len(images)} images; the limit is {most} (limit_mm_per_prompt)"
            )
        opened, pixels, tokens = [], 0, 0
        for index, given in enumerate(images):
            with naming("image", index):
                opened.append(image := UndecodedImage(given))
                pixels += image.size[0] * image.size[1]
                tokens += sum(
                    rows * columns for rows, columns in self._tiler.layout(image.size).grids
                )
            if pixels > MAX_PIXELS_IN_PROMPT:
                raise ValueError(f"the images have more than {MAX_PIXELS_IN_PROMPT} pixels in all")
            if tokens > self._max_model_len:
                raise too_long(self._max_model_len, f"at least {tokens} in its images alone")
        pictures: list[Picture] = []
        while opened:  # free each image's pixels before decoding the next
            with naming("image", len(pictures)):
                pictures.append(opened.pop(0).decode())
        return pictures

    def _expansion(self, picture: Picture) -> list[int]:
        grids, text = self._tiler.layout(picture.size)
        lengths, tokens = (rows * columns for rows, columns in grids), []
        for token in self._tokenizer.encode(text, add_special_tokens=False):
            tokens += [token] * (next(lengths) if token == self._token else 1)
        if self._token not in tokens:
            raise ValueError(f"images need the token {self._row_token}, which the tokenizer lacks")
        return tokens

    def _expand(
        self, tokens: list[int], places: list[int], expansions: list[list[int]]
    ) -> tuple[list[int], list[int]]:
        """The expanded tokens, and the start of each image's tokens in them."""
        expanded: list[int] = []
        starts, taken = [], 0
        padding = self._tokenizer.encode(self._tiler.padding, add_special_tokens=False)
        for place, expansion in zip(places, expansions, strict=True):
            self._extend(expanded, tokens[taken:place])
            self._extend(expanded, padding)
            starts.append(len(expanded))
            expanded += expansion + padding
            taken = place + 1
        self._extend(expanded, tokens[taken:])
        return expanded, starts

    def _extend(self, tokens: list[int], more: list[int]) -> None:
        """Append tokens. Line breaks that meet are tokenised together, as in one text."""
        seam = self._tokenizer.library.decode(tokens[-1:] + more[:1], skip_special_tokens=False)
        if tokens and more and set(seam) == {"\n"}:
            tokens[-1:] = self._tokenizer.encode(seam, add_special_tokens=False) + more[1:]
        else:
            tokens += more

    def _find(self, tokens: list[int], places: list[int], expansions: list[list[int]]) -> list[int]:
        """The start of each image's tokens, in a prompt that is already expanded."""
        starts, passed = [], 0
        for expansion in expansions:
            if passed < len(places):
                start = places[passed] - expansion.index(self._token)
                if start >= 0 and tokens[start : start + len(expansion)] == expansion:
                    starts.append(start)
            passed += expansion.count(self._token)
        if passed != len(places) or len(starts) < len(expansions):
            raise ValueError(
                f"the prompt needs one {self.placeholder} for each of its {len(expansions)} "
                f"images, but has {len(places)}"
            )
        return starts

    def _tiles(
        self, picture: Picture, positions: list[int], prompt: CheckedPrompt
    ) -> Iterator[Tile]:
        image, config = range(positions[0], positions[-1] + 1), self._config
        if config.disable_chunked_mm_input and len(image) > config.longest_chunk:
            raise ValueError(
                f"an image takes {len(image)} tokens, which the model or disable_chunked_mm_input "
                f"keeps in one chunk, but a chunk has at most {config.longest_chunk}; raise "
                "max_num_batched_tokens or long_prefill_token_threshold"
            )
        passed, salt = 0, key_root(prompt.cache_salt, prompt.adapter)
        for index, grid in enumerate(self._tiler.layout(picture.size).grids):
            digest = hashlib.sha256(salt + picture.digest + b"%d" % index).digest()
            start = positions[passed]
            yield Tile(
                start=start,
                grid=grid,
                digest=digest,
                image=image,
                picture=picture,
                index=index,
                adapter=prompt.adapter,
            )
            passed += grid[0] * grid[1]


def _places_of(wanted: int | None, tokens: list[int]) -> list[int]:
    return [index for index, token in enumerate(tokens) if token == wanted]
