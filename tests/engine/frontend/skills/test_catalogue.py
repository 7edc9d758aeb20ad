"""Prompts and readers, without an engine."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from engine import RequestError
from engine.checkpoint.hub import locate
from engine.frontend.call import Skill
from engine.frontend.skills.catalogue import prepare_skill
from engine.protocol.automata import coordinate_token, size_token
from tests.engine.images.pictures import SMOLVLM, inputs_for, noise, request_of
from tests.engine.models.folders import SMOLLM2

IMAGE = noise()


@pytest.fixture(scope="module")
def moondream(moondream_folder):
    return inputs_for(moondream_folder)


@pytest.fixture(scope="module")
def smolvlm():
    return inputs_for(locate(SMOLVLM, weights=False), end_tokens=(49279,))


def prepare(inputs, skill, **arguments):
    call = {"skill": skill, "image_url": IMAGE, "detail": "low", **arguments}
    reader = prepare_skill(call, inputs.tokenizer, inputs.info, inputs.vision).reader
    return SimpleNamespace(request=request_of(inputs, Skill(call)), reader=reader)


def spelled(inputs, pieces):
    each = [inputs.tokenizer.encode(piece) if isinstance(piece, str) else [piece] for piece in pieces]
    return [token for tokens in each for token in tokens]


def read(prepared, tokens):
    reader = prepared.reader()
    frames = [frame for token in tokens for frame in reader.add(token)] + reader.finish()
    assert [bool(frame.get("completed")) for frame in frames] == [False] * (len(frames) - 1) + [True]
    return frames, reader.result()


def test_skills_load_no_torch():
    code = "import sys, engine.frontend.skills.catalogue, engine.images.drawing; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


REFS = [coordinate_token(0.25), coordinate_token(1), coordinate_token(0.5), coordinate_token(0.25), size_token(1, 0.5)]


@pytest.mark.parametrize(
    ("skill", "arguments", "pieces", "regions", "bans"),
    [
        ("caption", {"length": "short"}, [1, 32708, 2, 12492, 3], None, {3}),
        ("caption", {}, [1, 32708, 2, 6382, 3], None, {3}),
        ("caption", {"length": "long"}, [1, 32708, 2, 4059, 3], None, {3}),
        ("query", {"question": "Why?"}, [1, 15381, 2, "Why?", 3, 3], None, {3}),
        ("query", {"question": "Why?", "reasoning": True}, [1, 15381, 2, "Why?", 3, 4], "free", set()),
        (
            "query",
            {"question": "?", "spatial_refs": [[0.25, 1], [0, 0, 1, 0.5]]},
            [1, 15381, 2, *REFS, "?", 3, 3],
            None,
            {3},
        ),
        ("point", {"object": "cat"}, [1, 2581, 2, " cat", 3], "point", set()),
        ("detect", {"object": "cat"}, [1, 7235, 476, 2, " cat", 3], "detect", set()),
    ],
)
def test_moondream_gets_its_own_prompts(moondream, skill, arguments, pieces, regions, bans):
    request = prepare(moondream, skill, **arguments).request
    assert list(request.prompt[request.images[0].end :]) == spelled(moondream, pieces)
    assert (request.regions, set(request.params.logit_bias), len(request.images)) == (regions, bans, 1)


def test_limit_follows_max_objects_and_never_passes_the_context(moondream):
    def limit(skill, **settings):
        request = prepare(moondream, skill, settings=settings, **{"object": "a"} if skill != "caption" else {}).request
        return request.params.max_tokens, len(request.prompt)

    assert [limit("point")[0], limit("detect", max_objects=2, max_tokens=99)[0], limit("caption")[0]] == [100, 6, 768]
    assert sum(limit("caption", max_tokens=10**6)) == 2048


def test_values_become_boxes_cut_to_the_image_and_an_unfinished_one_is_dropped(moondream):
    tokens = [coordinate_token(0.25), coordinate_token(0.5), size_token(1, 2**-10), coordinate_token(0.75)]
    box = {"x_min": 0, "y_min": 0.5 - 2**-11, "x_max": 0.75, "y_max": 0.5 + 2**-11}
    assert read(prepare(moondream, "detect", object="a"), tokens)[1] == {"objects": [box]}
    assert read(prepare(moondream, "point", object="a"), [*tokens[:2], 0])[1] == {"points": [{"x": 0.25, "y": 0.5}]}


def test_grounding_names_the_span_of_reasoning_that_its_points_belong_to(moondream):
    point = [coordinate_token(0.25), coordinate_token(0.5)]
    tokens = spelled(moondream, [" See é ", 7, *point, *point, point[0], 8, "cats", 9, " sit.", 3, " Two 🙂", 0])
    frames, result = read(prepare(moondream, "query", question="?", reasoning=True), tokens)
    grounding = [{"start_idx": 6, "end_idx": 10, "points": [[0.25, 0.5], [0.25, 0.5]]}]
    assert result == {"answer": "Two 🙂", "reasoning": {"text": "See é cats sit.", "grounding": grounding}}
    assert "".join(frame["chunk"] for frame in frames) == "Two 🙂" and frames[-1]["reasoning"] == result["reasoning"]


def test_spelled_reasoning_is_kept_out_of_the_stream_wherever_it_is_cut(smolvlm):
    prepared = prepare(smolvlm, "query", question="?", reasoning=True)
    tokens = spelled(smolvlm, [" It is red.\nAnswer: Red.\nAnswer: yes", 49279])
    for cut in range(len(tokens) + 1):
        frames, result = read(prepared, tokens[:cut])
        assert "".join(frame["chunk"] for frame in frames) == result["answer"]
        assert "Red.\nAnswer: yes".startswith(result["answer"]) and "It is red.".startswith(result["reasoning"]["text"])
    assert result == {"answer": "Red.\nAnswer: yes", "reasoning": {"text": "It is red.", "grounding": []}}


def test_spelled_boxes_are_ordered_distinct_and_whole_wherever_they_are_cut(smolvlm):
    prepared = prepare(smolvlm, "detect", object="a")
    tokens = spelled(smolvlm, [" [[0.90, 0.10, 0.25, 1.00], [0.90, 0.10, 0.25, 1.00], [0.00, 0.00, 0.11, 0.12]]"])
    boxes = [(0.25, 0.1, 0.9, 1.0), (0.0, 0.0, 0.11, 0.12)]
    found = [read(prepared, tokens[:cut])[1]["objects"] for cut in range(len(tokens) + 1)]
    assert {tuple(tuple(box.values()) for box in each) for each in found} == {(), (boxes[0],), tuple(boxes)}


def test_outline_is_closed_and_in_shares_of_its_box_wherever_it_is_cut(smolvlm):
    prepared = prepare(smolvlm, "segment", object="a")
    text = "Box: [0.60, 0.20, 0.20, 0.40]\nOutline: [[0.20, 0.20], [0.40, 0.20], [0.90, 0.20], [0.30, 0.30]]"
    tokens, paths = spelled(smolvlm, [text]), set()
    for cut in range(len(tokens) + 1):
        frames, result = read(prepared, tokens[:cut])
        assert "".join(frame.get("chunk", "") for frame in frames) == result["path"]
        assert frames[0]["bbox"] == result["bbox"] and frames[-1] == {"type": "final", "completed": True, **result}
        paths.add(result["path"])
    assert paths == {"", "M 0 0 L 1 0 L 1 1 L 0 1 Z", "M 0 0 L 0.5 0 L 1 0 L 0.25 0.5 Z"}
    assert frames[0] == {"type": "bbox", "bbox": {"x_min": 0.2, "y_min": 0.2, "x_max": 0.6, "y_max": 0.4}}


def test_other_model_is_told_the_spatial_refs_in_words(smolvlm):
    request = prepare(smolvlm, "query", question="What?", spatial_refs=[[0.5, 1], [0, 0.1, 0.2, 0.3]]).request
    assert "the point [0.50, 1.00] and the box [0.00, 0.10, 0.20, 0.30]" in smolvlm.tokenizer.decode(
        list(request.prompt)
    )


@pytest.mark.parametrize(
    ("skill", "arguments", "field"),
    [
        ("count", {}, "skill"),
        ("caption", {"length": "epic"}, "length"),
        ("caption", {"image_url": None}, "image_url"),
        ("caption", {"object": "cat"}, "object"),
        ("caption", {"detail": "tiny"}, "detail"),
        ("caption", {"settings": {"top_k": 1}}, "settings"),
        ("caption", {"settings": {"temperature": -1}}, "temperature"),
        ("caption", {"settings": {"max_tokens": 0}}, "max_tokens"),
        ("point", {}, "object"),
        ("point", {"object": " "}, "object"),
        ("point", {"object": "a", "settings": {"max_objects": 501}}, "max_objects"),
        ("query", {"question": "a" * 3000}, "prompt"),
        ("query", {"question": "?", "reasoning": "no"}, "reasoning"),
        ("query", {"question": "?", "image_url": None, "spatial_refs": [[0, 0]]}, "spatial_refs"),
        *(
            ("segment", {"object": "a", "spatial_refs": [ref]}, "spatial_refs")
            for ref in ([10, 20], [0.5], [0.9, 0, 0.1, 1], [float("nan"), 0], ["0", "0"], 0.5)
        ),
    ],
)
def test_bad_call_is_refused_by_its_field(moondream, skill, arguments, field):
    with pytest.raises(RequestError) as refusal:
        prepare(moondream, skill, **arguments)
    assert refusal.value.field == field


def test_text_model_answers_a_query_but_refuses_an_image():
    inputs = inputs_for(locate(SMOLLM2, weights=False))
    request = prepare(inputs, "query", question="Why?", image_url=None).request
    assert "Why?" in inputs.tokenizer.decode(list(request.prompt))
    with pytest.raises(RequestError, match="only text"):
        prepare(inputs, "caption")
