"""Tensors against the gguf library, and whole models against transformers."""

import json

import gguf
import numpy as np
import pytest
import torch

from engine import LLM, Grammar, SamplingParams
from engine.checkpoint.gguf.kinds import KINDS, complaint
from engine.core.loading import open_checkpoint
from engine.errors import DegasError
from engine.kernels import quantized
from engine.layers.formats.gguf_blocks import READERS
from tests.counts import usually
from tests.engine.checkpoint.gguf.files import converted
from tests.engine.models.test_oracle import MODELS, our_logits

EVERY_KIND = [kind.name for kind in KINDS.values()]
SMALL = {"device": "cpu", "kernels": "reference", "max_num_seqs": 2, "max_num_batched_tokens": 32}


def test_types_have_the_librarys_numbers_and_sizes():
    for each in gguf.GGMLQuantizationType:
        if each in KINDS:
            assert KINDS[each] == (each.name, *gguf.GGML_QUANT_SIZES[each])
        else:
            assert f"type {each.name}," in complaint(each.value) or each > 41


@pytest.mark.parametrize("kind", [kind for kind in KINDS.values() if kind.block > 1], ids=lambda kind: kind.name)
def test_any_bytes_unpack_to_just_what_the_library_gives(kind):
    blocks = np.random.default_rng(0).integers(256, size=(300, 3, kind.block_bytes), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0, 0] = np.arange(300)
        blocks[..., 0] %= 255  # which is not a number
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks.reshape(300, -1).copy(), gguf.GGMLQuantizationType[kind.name])
    matrix = READERS[kind.name](blocks)
    np.testing.assert_array_equal(matrix.unpacked().numpy(), expected)
    assert matrix.nbytes <= 1.2 * blocks.nbytes


@pytest.mark.parametrize("name", usually(["llama3-rope", "llama-biases-sharded", "qwen2", "qwen3-tied"], full=MODELS))
@pytest.mark.parametrize("kernels", usually(["reference"], full=["reference", "auto"]))
def test_float32_logits_of_a_file_of_every_type_match_transformers(words, tmp_path, monkeypatch, name, kernels):
    monkeypatch.setattr(quantized, "_SLAB", 100 * 256)  # so that a matrix has several, which are not whole heads
    options, turn = dict(MODELS[name]), 3 * list(MODELS).index(name) % len(EVERY_KIND)
    most_tensors = 12 if options.pop("shard", None) else 0
    contents, oracle = converted(words, EVERY_KIND[turn:] + EVERY_KIND[:turn], **options)
    path = contents.write(tmp_path / "model.gguf", most_tensors)
    tokens = torch.randint(400, (90,), generator=torch.Generator().manual_seed(0))
    ours = our_logits(path, tuple(tokens.tolist()), (17, 90), dtype="float32", kernels=kernels)
    torch.testing.assert_close(ours, oracle(tokens[None]).logits[0, [16, 89]], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kinds", "dtype"), [(["F16"], "float16"), (["BF16"], "bfloat16"), (["F16", "Q8_0"], "bfloat16")]
)
def test_precision_is_the_files_own(words, tmp_path, kinds, dtype):
    path = converted(words, kinds, hidden_size=64, intermediate_size=64)[0].write(tmp_path / "model.gguf")
    checkpoint = open_checkpoint(str(path))
    assert checkpoint.spec.dtype == dtype
    assert checkpoint.inventory.scheme == "GGUF Q8_0" * ("Q8_0" in kinds)


def test_file_chats_with_a_grammar_and_tools_and_drafts_for_itself(sound, tmp_path):
    path, chat = sound.write(tmp_path / "model.gguf"), [{"role": "user", "content": "Hello"}]
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    drafter = {"method": "draft_model", "model": str(path), "num_speculative_tokens": 2}
    with LLM(path, kv_cache_tokens=256, speculative_config=drafter, **SMALL) as llm:
        assert llm.info.quantization == "GGUF Q8_0"
        (reply,) = llm.chat(
            chat,
            SamplingParams(seed=0, grammar=Grammar("regex", "(yes|no)!")),
            chat_template_kwargs={"enable_thinking": False},
        )
        assert reply.text.strip() in ("yes!", "no!")
        options = {
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        (reply,) = llm.chat(chat, SamplingParams(seed=0), tools=tools, **options)
        assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("f", {"a": 7})]


def test_scale_that_is_not_a_number_is_refused_as_it_loads(sound, tmp_path):
    data, kind = sound.tensors["blk.1.ffn_up.weight"]
    data = data.copy()
    data[5, 34:36] = 255
    weights = open_checkpoint(
        str(sound.changed(tensors={"blk.1.ffn_up.weight": (data, kind)}).write(tmp_path / "a.gguf"))
    ).weights
    with pytest.raises(DegasError, match=r"damaged \(blk.1.ffn_up.weight has a scale that is not"):
        weights("model.layers.1.mlp.up_proj.weight", (64, 64))


def test_changed_file_is_read_anew_and_never_by_its_earlier_header(sound, tmp_path):
    path = sound.write(tmp_path / "model.gguf")
    first = open_checkpoint(str(path))
    assert open_checkpoint(str(path)).folder == first.folder
    sound.changed({"llama.context_length": 128}).write(tmp_path / "new.gguf").replace(path)  # of the same size
    assert open_checkpoint(str(path)).spec.context == 128
    with pytest.raises(DegasError, match="has changed since it was checked"):
        first.weights("model.norm.weight", (64,))
    with pytest.raises(DegasError, match="has changed since it was checked"):
        open_checkpoint(str(first.folder))  # as a replica does that starts later


def test_derived_folder_is_mended_or_its_place_is_named(sound, tmp_path, assets):
    path = sound.write(tmp_path / "model.gguf")
    assets.touch()
    with pytest.raises(DegasError, match="set HF_ASSETS_CACHE to a writable folder"):
        open_checkpoint(str(path))
    assets.unlink()
    first = open_checkpoint(str(path))
    (first.folder / "config.json").write_text("{")
    assert open_checkpoint(str(path)).spec == first.spec
