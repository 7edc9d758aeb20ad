"""Templates that drop or refuse parts of a conversation, each in the way of some published one."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import RequestError
from engine.text.chat import prepare_chat
from engine.text.tokenizer import Tokenizer
from tests.engine.text import folders
from tests.engine.text.test_chat import HELLO, call, prompt, say, tool

TURNS = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
SYSTEM = "(messages | selectattr('role', 'eq', 'system') | list)"
# It spells each argument's type, and drops what the assistant says beside a call.
SIGNATURES = """
{%- set names = {'string': 'str', 'integer': 'int'} %}
{%- for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}
  {%- for name, schema in tool.function.parameters.properties | items %}{{ ' ' + names[schema.type] }}{% endfor %}
  {{- tool.function.parameters | tojson }}
{%- endfor %}
{%- for m in messages %}[{{ m.role }}]
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
  {%- else %}{{ m.content }}{% endfor %}
{%- endfor %}"""
TEMPLATES = {
    "last system": "{% if " + SYSTEM + " %}[system]{{ " + SYSTEM + "[-1].content }}{% endif %}" + TURNS,
    "first system": "{% if messages[0].role == 'system' %}[system]{{ messages[0].content }}{% endif %}" + TURNS,
    "no system": TURNS,
    "alternating": folders.ALTERNATING,
    "signatures": SIGNATURES,
    "bare": folders.BARE,
    "last turn": "{{ messages[-1].content }}",
}


@pytest.fixture(scope="module")
def under(tmp_path_factory):
    return cache(lambda name: Tokenizer(folders.qwen(tmp_path_factory.mktemp("fitting"), TEMPLATES[name])))


def conversation(roles):
    messages = []
    for number, role in enumerate(roles):
        if role == "call":
            calls = [call(f"{number}{each}", "weather", json.dumps({"city": f"#{number}{each}#"})) for each in "ab"]
            messages.append(say("assistant", f"#{number}#", tool_calls=calls))
            messages += [say("tool", f"#{number}{each}r#", tool_call_id=f"{number}{each}") for each in "ab"]
        else:
            messages.append(say(role, f"#{number}#"))
    return messages


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ("alternating", "last turn")])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "call"]), min_size=1), st.booleans())
def test_every_part_of_any_conversation_is_in_the_prompt_once(under, name, roles, with_tools):
    messages, tools = conversation(roles), [tool(description="#tool#")] * with_tools
    text = prompt(under(name), messages, tools=tools)
    assert sorted(re.findall(r"#\w+#", text)) == sorted(re.findall(r"#\w+#", json.dumps([messages, tools])))


@pytest.mark.parametrize(
    ("name", "roles", "expected"),
    [
        ("last system", ["system", "developer", "user"], "[system]#0#\n\n#1#[user]#2#"),
        ("first system", ["system", "developer", "user"], "[system]#0#\n\n#1#[user]#2#"),
        ("first system", ["system", "assistant", "developer", "user"], "[system]#0#[assistant]#1#[user]#2#\n\n#3#"),
        ("no system", ["system", "user"], "[user]#0#\n\n#1#"),
        ("alternating", ["system", "developer", "user"], "[INST] #0#\n\n#1#\n\n#2# [/INST]"),
        ("alternating", ["user", "user"], "[INST] #0#\n\n#1# [/INST]"),
        ("alternating", ["system", "user", "assistant", "assistant"], "[INST] #0#\n\n#1# [/INST]#2#\n\n#3#<|im_end|>"),
        ("signatures", ["system", "developer", "user"], "[system]#0#[system]#1#[user]#2#"),
    ],
)
def test_conversation_is_changed_no_more_than_its_template_needs(under, name, roles, expected):
    assert prompt(under(name), conversation(roles)) == expected


def test_white_space_beside_a_call_gets_no_turn_of_its_own(under):
    def text(content):
        return prompt(under("signatures"), [*HELLO, say("assistant", content, tool_calls=[call("1", "weather", "{}")])])

    assert text("\n\n") == text("")


def test_message_that_cannot_be_shown_is_refused_by_its_place(under):
    with pytest.raises(RequestError, match=r"leaves messages\[0\] out of the prompt"):
        prepare_chat(under("last turn"), conversation(["user", "assistant", "user"]))


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ({"description": "Sun"}, 'f: Sun{"type": "object", "properties": {}}'),
        ({"parameters": {"properties": {"a": {"type": "integer"}}}}, "f:  int{"),
        ({"parameters": {"properties": {"a": {"type": ["string", "null"]}}}}, '{"type": "string", "nullable": true}'),
        ({"parameters": {"properties": {"a": {"type": "array"}}}}, "You can call the functions below"),
    ],
)
def test_tool_that_the_template_cannot_take_as_it_is_is_shown(under, function, shown):
    tools = [{"type": "function", "function": {"name": "f", **function}}]
    assert shown in prompt(under("signatures"), HELLO, tools=tools)
