"""SmolVLM against transformers, from a conversation with pictures to the tokens of the reply."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from engine import LLM, SamplingParams
from engine.checkpoint.hub import locate
from tests.counts import only_in_full, usually
from tests.engine.models.folders import SIZES, SMOLVLM, edit, randomise
from tests.engine.models.pictures import SHAPES, noise, picture

TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
# name: (model_type, a tile's side, scale_factor, tied)
SMALL = {"idefics3": ("idefics3", 32, 4, False), "smolvlm-tied-odd-side": ("smolvlm", 38, 3, True)}


def ours(parts, low=False):
    """A user's turn of texts and pictures."""
    detail = "low" if low else "auto"
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part, "detail": detail}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def theirs(processor, parts, low=False, **options):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[images] if images else None, do_image_splitting=not low, **options)


def processor_of(folder):
    """With the image processor that uses Pillow, whether or not torchvision is installed."""
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    run = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
    images, tokenizer = Idefics3ImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return Idefics3Processor(images, tokenizer, image_seq_len=run, chat_template=template)


def with_smolvlm_files(folder, side, run):
    """Its preprocessor for tiles of another size, and links to its tokenizer and template."""
    published = locate(SMOLVLM, weights=False)
    sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    edit(
        folder / "preprocessor_config.json", **json.loads((published / "preprocessor_config.json").read_text()) | sizes
    )
    edit(folder / "processor_config.json", image_seq_len=run)
    for path in published.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    return folder


def greedy(oracle, processor, parts, low, length):
    """The prompt's tokens, the reply's, and their logprobs."""
    inputs = theirs(processor, parts, low, return_tensors="pt")
    settings = {"max_new_tokens": length, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        made = oracle.generate(**inputs, **settings)
    prompt = inputs.input_ids[0].tolist()
    return prompt, made.sequences[0, len(prompt) :].tolist(), torch.cat(made.logits).log_softmax(1).amax(1).tolist()


def assert_equal(replies, expected, tolerance):
    for reply, (prompt, tokens, logprobs) in zip(replies, expected, strict=True):
        assert reply.prompt_token_ids == prompt
        assert reply.token_ids == tokens
        assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs, abs=tolerance)


@pytest.fixture(scope="module", params=SMALL)
def small(request, tmp_path_factory):
    """Its folder, conversations of up to 17 tiles a picture, and what transformers makes of them."""
    (kind, side, scale, tied), folder = SMALL[request.param], tmp_path_factory.mktemp(request.param)
    text = SIZES | {"model_type": "llama", "hidden_size": 64, "vocab_size": 49_280, "max_position_embeddings": 1024}
    settings = {"scale_factor": scale, "tie_word_embeddings": tied, "image_token_id": 49_190}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=TOWER | {"image_size": side}, **settings)
    oracle = randomise(AutoModelForImageTextToText.from_config(config)).eval()
    oracle.save_pretrained(folder)
    processor = processor_of(with_smolvlm_files(folder, side, run=(side // 4 // scale) ** 2))
    pictures = [noise((width // 8 + 1, height // 8 + 1)) for width, height in SHAPES]
    cases = [([each, "What is this?"], False) for each in pictures]
    cases += [(["Is", pictures[0], "like", *pictures[5:7], "?"], low) for low in (False, True)] + [(["Hello"], False)]
    return folder, cases, [greedy(oracle, processor, *case, 4) for case in cases]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_small_model_equals_transformers_with_every_tiling_alone_and_batched(small, kernels):
    folder, cases, expected = small
    params, chats = SamplingParams(temperature=0, max_tokens=4, logprobs=0), [ours(*case) for case in cases]
    sizes = {"kv_cache_tokens": 4096, "max_num_seqs": 8, "max_num_batched_tokens": 50}
    with LLM(folder, device="cpu", dtype="float32", kernels=kernels, enable_prefix_caching=False, **sizes) as llm:
        assert_equal([llm.chat(chat, params)[0] for chat in chats], expected, 1e-4)
        assert_equal(llm.chat(chats, params), expected, 1e-4)


def test_smolvlm_prompts_equal_transformers_at_the_published_size():
    folder, pictures = locate(SMOLVLM, weights=False), [picture(size) for size in SHAPES]
    cases = [[each, "What is this?"] for each in pictures] + [["Is", pictures[5], "like", pictures[6], "?"]]
    with LLM(folder, device="simulated", gpu_profile="b200") as llm:
        replies = llm.chat([ours(parts) for parts in cases], SamplingParams(max_tokens=1))
    processor, unscaled = processor_of(folder), {"do_rescale": False, "do_normalize": False, "do_pad": False}
    for reply, parts in zip(replies, cases, strict=True):
        assert reply.prompt_token_ids == theirs(processor, parts, **unscaled).input_ids[0]


def encode_each_tile_once(tower):
    forward = tower.forward

    @cache
    def encoded(data, shape):
        return forward(torch.frombuffer(bytearray(data), dtype=torch.float32).view(1, *shape)).last_hidden_state

    def remembering(pixel_values, **_):
        tiles = [encoded(tile.numpy().tobytes(), tile.shape) for tile in pixel_values]
        return BaseModelOutput(last_hidden_state=torch.cat(tiles))

    tower.forward = remembering


@only_in_full
def test_smolvlm_greedy_tokens_equal_transformers_alone_and_batched():
    """A tile takes seconds, so each picture is one, and each side encodes it once. benchmarks/vision.py tiles them.

    A picture's shape ends at its crop, and the tests above and test_processors.py have all shapes.
    The two rounds begin with different words, so the second finds the tiles' features but none of the first's KV.
    """
    folder, pictures, length = (
        locate(SMOLVLM, weights=True),
        [picture(size) for size in usually(SHAPES[:8:4], full=SHAPES[::4])],
        3,
    )
    oracle = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    encode_each_tile_once(oracle.model.vision_model)
    processor, params = processor_of(folder), SamplingParams(temperature=0, max_tokens=length, logprobs=0)
    shown = [[each] for each in pictures] + [pictures[:2]]
    batched, alone = ([([question, *images], True) for images in shown] for question in ("Colours?", "Shapes?"))
    with LLM(folder, device="cpu", dtype="float32", kv_cache_tokens=4096, max_num_seqs=12) as llm:
        replies = llm.chat([ours(*case) for case in batched], params)
        replies += [llm.chat(ours(*case), params)[0] for case in alone]
    assert_equal(replies, [greedy(oracle, processor, *case, length) for case in batched + alone], 2e-3)
    assert len({reply.logprobs[0].logprob for reply in replies}) == len(replies)
