import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscaling.hint import IMAGE_TOKENS, Image, chat_pieces, estimate
from autoscaling.prefixes import MOST_KEYS, Prefixes, holds

CONTENTS = [None, 5, "text", {"text": 1}, [None, [], {}], [{"image_url": 1}, {"image_url": {"url": None}}]]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 40_000), st.integers(0, 40_000))
def test_a_prompt_has_the_marks_of_its_prefix_however_it_is_cut(length, more):
    text = "".join(map(str, range(20_000)))
    prefix = estimate([[text[:length]]]).marks
    whole = estimate([[text[: length // 3], text[length // 3 : length + more]]]).marks
    assert whole[: len(prefix)] == prefix
    assert length < 1024 or prefix[-1].tokens * 4 >= 0.8 * length


def test_another_salt_or_image_shares_no_mark():
    hints = [estimate([[Image(image), "x" * 2000]], salt=salt) for image in ("a", b"b") for salt in ("", "s")]
    keys = [key for hint in hints for key, _ in hint.marks]
    assert len(set(keys)) == len(keys) > 4


def test_questions_about_one_image_share_its_mark():
    def ask(question):
        parts = [{"type": "image_url", "image_url": {"url": "data:," + "A" * 9999}}, {"type": "text", "text": question}]
        return estimate([chat_pieces([{"role": "user", "content": parts}])])

    assert ask("who?").marks[0] == ask("where is it?").marks[0]
    assert IMAGE_TOKENS < ask("who?").prompt_tokens < IMAGE_TOKENS + 20


def test_token_ids_count_exactly_and_every_prompt_counts():
    hint = estimate([[list(range(300))], [[1, 2]]], max_tokens=7, n=3)
    assert (hint.prompt_tokens, hint.max_tokens, hint.replies) == (302, 7, 6)


@pytest.mark.parametrize("content", CONTENTS)
def test_a_request_that_is_not_valid_still_gets_a_hint(content):
    messages = [{"role": content, "content": content, "tool_calls": content}, {"content": "\ud800"}, {}]
    assert estimate([chat_pieces(messages, [content]), [[-1, 2**70]]], salt="\udfff").prompt_tokens > 0


def test_another_attempt_has_a_later_ticket_and_avoids_all_that_failed():
    hint = estimate([["hello"]])
    again = pickle.loads(pickle.dumps(hint.again("a").again("b")))
    assert again.avoid == {"a", "b"} and again.ticket > hint.ticket


def test_prefixes_forget_the_oldest_prompt_from_its_end():
    old, new = (estimate([[letter * 4096]]).marks for letter in "ab")
    prefixes = Prefixes(1024 + 512)
    assert (prefixes.add(old), prefixes.add(new), prefixes.add(new)) == (0, 0, 1024)
    assert [tokens for key, tokens in old if holds(prefixes.bitmap(), key)] == list(range(64, 513, 64))


def test_the_bitmap_stays_small_and_is_rarely_wrong():
    prefixes = Prefixes(10**9)
    marks = [estimate([[f"{number:0256}"]]).marks for number in range(2 * MOST_KEYS)]
    for each in marks:
        prefixes.add(each)
    found = [holds(prefixes.bitmap(), each[0].key) for each in marks]
    assert all(found[MOST_KEYS:]) and sum(found[:MOST_KEYS]) < 0.05 * MOST_KEYS
    assert len(prefixes.bitmap()) <= 16384
