import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.request import Grammar, SamplingParams
from engine.text.detokenizer import StopStrings
from engine.text.transcript import Transcript

seeded = settings(derandomize=True, deadline=None, max_examples=200)
words = st.text("abé🙂", min_size=1, max_size=4)


def play(tokenizer, tokens, *, continues=(), end_tokens=(), **params):
    transcript = Transcript(tokenizer, SamplingParams(**params), end_tokens, continues)
    return [*map(transcript.add, tokens), transcript.finish("length")], transcript


def letters(tokenizer, text):
    return [id for letter in text for id in tokenizer.encode(letter, add_special_tokens=False)]


@seeded
@given(tokens=st.lists(st.integers(0, 400)))
def test_any_tokens_give_the_text_that_transformers_decodes(load, oracle, tokens):
    tokenizer = load("qwen")
    assert "".join(play(tokenizer, tokens)[0]) == oracle(tokenizer).decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["llama", "pieces"])
@seeded
@given(text=st.text("ab é日🙂ᚠ\n"), cut=st.integers(0, 20))
def test_a_completion_joins_its_prompt_without_half_a_character(load, kind, text, cut):
    tokenizer, text = load(kind), "x" + text
    tokens = tokenizer.encode(text)
    head = tokenizer.decode(tokens[:cut], skip_special_tokens=True)
    if text.startswith(head) and (head or cut <= 1):  # the prompt ends between characters
        assert head + "".join(play(tokenizer, tokens[cut:], continues=tokens[:cut])[0]) == text


def test_leading_space_is_dropped_only_where_a_text_starts(load):
    tokenizer = load("pieces")
    dog = tokenizer.encode("dog", add_special_tokens=False)
    assert "".join(play(tokenizer, dog)[0]) == "dog"
    assert "".join(play(tokenizer, dog, continues=tokenizer.encode(""))[0]) == "dog"
    assert "".join(play(tokenizer, dog, continues=tokenizer.encode("lazy"))[0]) == " dog"
    assert "".join(play(tokenizer, dog, grammar=Grammar("regex", " dog"))[0]) == " dog"


@seeded
@given(pieces=st.lists(words, max_size=12), stops=st.lists(words, min_size=1, max_size=3))
def test_stop_strings_send_all_that_is_safe_and_nothing_else(pieces, stops):
    finder, sent, text = StopStrings(stops), "", ""
    for piece in pieces:
        sent, text = sent + finder.add(piece), text + piece
        if starts := [text.index(stop) for stop in stops if stop in text]:
            assert finder.found and sent + finder.flush() == text[: min(starts)]
            return
        safe = min(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
        assert not finder.found and sent == text[:safe]
    assert sent + finder.flush() == text


def test_stop_string_ends_the_reply_and_later_tokens_are_dropped(load):
    tokenizer = load("qwen")
    pieces, transcript = play(tokenizer, letters(tokenizer, "abᚠcdef"), stop=["ᚠc"])
    assert ("".join(pieces), transcript.reason) == ("ab", "stop")
    assert transcript.tokens == letters(tokenizer, "abᚠc")


def test_held_text_is_flushed_at_the_end(load):
    tokenizer = load("qwen")
    pieces, transcript = play(tokenizer, letters(tokenizer, "abᚠ")[:-1], stop=["bc"])
    assert (pieces, transcript.reason) == (["a", "", "", "", "b\ufffd"], "length")


@pytest.mark.parametrize(("min_tokens", "text"), [(0, "a"), (2, "a"), (3, "abcx"), (6, "abcxbc")])
def test_stop_string_counts_only_once_min_tokens_are_past(load, min_tokens, text):
    tokenizer = load("qwen")
    assert "".join(play(tokenizer, letters(tokenizer, "abcxbc"), stop=["bc"], min_tokens=min_tokens)[0]) == text


def test_end_and_stop_tokens_are_counted_but_not_shown(load):
    tokenizer = load("qwen")
    tokens = letters(tokenizer, "a.")
    for ending in ({"end_tokens": tokens[1:]}, {"stop_token_ids": tokens[1:]}):
        pieces, transcript = play(tokenizer, tokens, **ending)
        assert ("".join(pieces), transcript.tokens) == ("a", tokens)
    assert "".join(play(tokenizer, tokens, end_tokens=tokens[1:], ignore_eos=True)[0]) == "a."
