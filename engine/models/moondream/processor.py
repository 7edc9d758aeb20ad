"""A picture becomes one run of tokens, from itself as a whole and its overlapping tiles. A chat becomes one query."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import RequestError
from engine.models.moondream.prompts import MoondreamPrompts
from engine.models.processor import VisionProcessor, opened
from engine.models.tiling import LANCZOS, Size, Tiling
from engine.protocol.merging import Grid, Stitch
from engine.protocol.request import ImageInput
from engine.protocol.spec import VisionSpec
from engine.text.chat import Prompt
from engine.text.conversation import ImagePart, read_messages
from engine.text.tokenizer import Tokenizer
from engine.text.tools import chosen_tools, read_tools

if TYPE_CHECKING:
    from PIL.Image import Image


class MoondreamProcessor(VisionProcessor):
    def __init__(self, folder: Path, spec: VisionSpec) -> None:
        super().__init__(folder, spec)
        assert isinstance(spec.merge, Stitch)
        self._tiling = Tiling(spec, LANCZOS, overlap=2 * spec.merge.margin * spec.patch)

    def layout(self, size: Size, low_detail: bool = False) -> Grid:
        """As many tiles as are allowed, in about the picture's shape."""
        stride, most = self._tiling.stride, self.spec.most_crops - 1
        width, height = (side - self._tiling.overlap for side in size)
        if low_detail or min(width, height) <= stride:
            return 1, 1
        rows, columns = math.ceil(height / stride), math.ceil(width / stride)
        if rows * columns > most:
            shrink = math.sqrt(most / (rows * columns))
            # A long strip would still be over the limit, which Moondream's own code lets pass.
            return min(max(int(rows * shrink), 1), most), min(max(int(columns * shrink), 1), most)
        rows = max(rows, int(math.sqrt(most * height / width)))
        columns = max(columns, int(math.sqrt(most * width / height)))
        if rows * columns <= most:
            return rows, columns
        return (rows, most // rows) if columns > rows else (most // columns, columns)

    def prepare_chat(self, tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], **options: Any) -> Prompt:
        """The model has no chat template, so the turns are joined into one question."""
        if chosen_tools(read_tools(options.get("tools")), options.get("tool_choice"))[0]:
            raise RequestError("this model cannot call tools; leave them out, or ask for a response_format", "tools")
        images: list[ImagePart] = []
        turns = read_messages(messages, images.append)
        if len(images) > 1:
            raise RequestError(
                f"there are {len(images):,} images but this model takes one in a conversation", "messages"
            )
        if continues := options.get("continue_final_message"):
            begun = turns.pop()["content"]
        else:
            begun = "" if options.get("add_generation_prompt", True) else None
        prompts = self.native_skills(tokenizer, opened(images[0]) if images else None)
        prompt = prompts.query(_as_question(turns), (), begun)
        return replace(prompt, grammar=options.get("grammar"), continues=prompt.tokens if continues else ())

    def images(self, picture: "Image", low_detail: bool = False) -> list[ImageInput]:
        grid, tiling = self.layout(picture.size, low_detail), self._tiling
        whole = tiling.tiles(tiling.fitted(picture, (1, 1)))
        tiles = whole if grid == (1, 1) else tiling.tiles(tiling.fitted(picture, grid))
        return [self._image(whole + tiles, grid, self.spec.most_bidirectional)]

    def native_skills(self, tokenizer: Tokenizer, image: ImagePart | None) -> MoondreamPrompts:
        return MoondreamPrompts(tokenizer, image, self.spec.patches)


def _as_question(turns: Sequence[Mapping[str, Any]]) -> str:
    spoken = [turn for turn in turns if turn["content"]]
    several = sum(turn["role"] != "system" for turn in spoken) > 1
    return "\n".join(
        f"{turn['role'].capitalize()}: {turn['content']}" if several and turn["role"] != "system" else turn["content"]
        for turn in spoken
    )
