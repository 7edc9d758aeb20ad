"""Sorting a chat reply's text into content, thinking and tool calls, the same however the text is split."""

import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

from engine.protocol.request import Grammar
from engine.text.arguments import arguments_of, as_written, parsed
from engine.text.conversation import MAX_CALLS
from engine.text.detokenizer import unfinished

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
MAX_FORCED_CALLS = 32  # a model that may write nothing but calls can go on until its context is full

# tagged: <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen and Hermes write it.
# bare: just {"name": ..., "parameters": ...}, as Llama 3 writes it.
CallStyle = Literal["tagged", "bare"]
Thinking = Literal["never", "optional", "begun"]  # begun: the prompt holds the opening tag
Kind = Literal["content", "reasoning", "call", "arguments"]

_SPACE = " \t\r\n"
_OUTSIDE_STRINGS = re.compile(r'[{}\[\]"<]')
_INSIDE_STRING = re.compile(r'["\\]')

T = TypeVar("T")
_Reading = Generator[None, None, T]  # yields when it needs more text


class Fragment(NamedTuple):
    """A piece of a reply. A `call` holds the function's name, and is followed by pieces of its `arguments`."""

    kind: Kind
    text: str
    call: int = 0  # which of the reply's calls, from 0
    at: int = 0  # where in the reply's text it begins; a call that is sent whole has the place of its opening


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in the replies to one prompt. Plain data, so it can go to another process."""

    thinking: Thinking = "never"
    style: CallStyle = "tagged"
    functions: frozenset[str] = frozenset()  # with none, no call is looked for
    constrained: bool = False  # a grammar makes sure that the reply is well-formed calls
    parallel: bool = True
    answer: Grammar | None = None  # what the content follows; a grammar then makes the reply that, or calls
    schemas: tuple[tuple[str, str], ...] = ()  # where a grammar binds calls: each function's name and JSON Schema

    @property
    def parsed(self) -> bool:
        """Whether a reply can hold anything but content."""
        return bool(self.functions) or self.thinking != "never"

    @property
    def most_calls(self) -> int:
        return 1 if not self.parallel else MAX_FORCED_CALLS if self.constrained else MAX_CALLS

    def parser(self) -> "ReplyParser":
        return ReplyParser(self)


class ReplyParser:
    """`feed` it one reply's text, then call `finish`.

    What is sent cannot be taken back. So a call's arguments are streamed only if a grammar constrains them.
    Any other call is held until it is whole, and becomes content if it is malformed or names no known function.
    """

    def __init__(self, format: ReplyFormat) -> None:
        self.calls = 0  # if there are any, a finish reason of `stop` becomes `tool_calls`
        self.done = False  # the last call is complete: the rest is dropped, and need not be generated
        self.inside = format.thinking == "begun"  # the text so far ends within thinking or a call
        self._format = format
        self._only_calls = format.constrained  # if so, anything else is a call's frame that was cut short
        self._text = ""  # not yet read
        self._read = 0  # characters before those
        self._ended = self._cut_short = False
        self._fragments: list[Fragment] = []
        self._reading = self._reply()

    def feed(self, text: str) -> list[Fragment]:
        if not self.done:
            self._text += text
            next(self._reading, None)
        fragments, self._fragments = self._fragments, []
        return fragments

    def finish(self, text: str = "", *, cut_short: bool = False) -> list[Fragment]:
        """Takes the last text, if there is any, and gives up all that was held back."""
        self._ended, self._cut_short = True, cut_short
        return self.feed(text)

    def _reply(self) -> _Reading[None]:
        format = self._format
        if format.thinking != "never":
            yield from self._thoughts()
        if format.functions:
            yield from self._tagged_calls() if format.style == "tagged" else self._bare_calls()
        while not self.done:
            self._send("content", self._cut(len(self._text)))
            yield

    def _thoughts(self) -> _Reading[None]:
        format = self._format
        if format.thinking == "optional":
            space = yield from self._skip(_SPACE)
            if not (yield from self._take(THINK_OPEN)):
                self._unread(space)
                return
        self.inside = True
        yield from self._skip(_SPACE)
        free = format.functions and not format.constrained and not format.answer  # a grammar would close the tag
        if not (free and (yield from self._ends_in_calls())):
            yield from self._send_until("reasoning", THINK_CLOSE)
            yield from self._skip("\n")
        self.inside = False

    def _ends_in_calls(self) -> _Reading[bool]:
        """Read thoughts up to the first that looks like a call. It is one only if the model never closes the tag."""
        opener, first = (CALL_OPEN, "{") if self._format.style == "tagged" else ("{", '"')
        while (held := (yield from self._send_until("reasoning", THINK_CLOSE, opener))).endswith(opener):
            held += yield from self._skip(_SPACE + "[")
            if self._text.startswith(first):
                held += yield from self._hold_until(THINK_CLOSE)
                break
            self._send("reasoning", held)
        rest = ReplyParser(replace(self._format, thinking="never"))
        if not self._text and not self._cut_short and not held.endswith(THINK_CLOSE):
            rest.finish(held)
        self._unread(held)
        return bool(rest.calls)

    def _tagged_calls(self) -> _Reading[None]:
        if self._format.answer:  # its strings may spell anything, so only its start can be a call
            if not (yield from self._take(CALL_OPEN)):
                return
            self._unread(CALL_OPEN)
            self._only_calls = True
        while opening := (yield from self._send_until("content", CALL_OPEN)):
            self.inside = True
            opening += yield from self._skip(_SPACE + "[")  # SmolLM2 puts a list between the tags
            if not (yield from self._calls(opening, ",]")):
                continue
            if self.done:
                return
            yield from self._take(CALL_CLOSE)
            yield from self._skip(_SPACE)
            if self._format.constrained and not self._text.startswith("<"):
                self.done = True
                return

    def _bare_calls(self) -> _Reading[None]:
        if self._format.answer:
            yield from self._calls((yield from self._skip(_SPACE)), ";")
            return
        yield from self._calls((yield from self._skip(_SPACE + "[")), ";,]")
        while not self.done and (opening := (yield from self._send_until("content", "{"))):
            after = yield from self._skip(_SPACE)
            if self._text.startswith('"'):
                self._unread("{" + after)
                yield from self._calls(opening[:-1], ";,")
            else:  # prose or code, which should not be held back
                self._send("content", opening + after)

    def _calls(self, opening: str, separators: str) -> _Reading[bool]:
        """Read calls in a row. False if one was malformed, which went out as content after its `opening`."""
        while (yield from self._call(opening)):
            if self.calls == self._format.most_calls:
                self.done = True
                return True
            opening = yield from self._skip(_SPACE + separators)
            if not self._text.startswith("{"):
                return True
        return False

    def _call(self, opening: str) -> _Reading[bool]:
        pieces: list[str] = []
        nested: list[str] = []  # the pieces of the values inside the call's object
        streaming, whole, at = False, False, self._read - len(opening)
        self.inside = True
        depth, in_string = 0, False
        while depth or (not pieces and self._text.startswith("{")):
            while not self._text and not self._ended:
                yield
            piece, mark = self._scan(in_string)
            if not piece and mark == "\\" and not self._ended:
                yield
                continue
            if not piece:
                break
            if mark in ("{", "[") and depth == 1:  # keep the key apart from its value
                self._unread(mark)
                piece = piece[:-1]
                pieces.append(piece)
                if self._format.constrained and not nested and (name := self._name("".join(pieces) + "{}}")):
                    streaming = True
                    self._begin(name, at)
                piece = self._cut(1)
            inside = depth > 1
            in_string ^= mark == '"'
            depth += (mark in ("{", "[")) - (mark in ("}", "]"))
            pieces.append(piece)
            if inside or depth > 1:
                nested.append(piece)
                if streaming:
                    self._send("arguments", piece)
            whole = not depth
        self.inside = False
        if streaming:
            return True
        text = "".join(pieces)
        if whole and (name := self._name(text)) and (arguments := as_written(text, "".join(nested))):
            self._begin(name, at)
            self._fragments.append(Fragment("arguments", arguments, self.calls - 1, at))
            return True
        self._send("content", opening + text)
        return False

    def _scan(self, in_string: bool) -> tuple[str, str]:
        """Read through the next character that matters to JSON's nesting. Gives the text and that character.

        It stops short of a `<` outside a string, where a broken call has run into a tag, and of half an escape.
        """
        match = (_INSIDE_STRING if in_string else _OUTSIDE_STRINGS).search(self._text)
        if not match:
            return self._cut(len(self._text)), ""
        end = match.end() + (match[0] == "\\")
        if match[0] == "<" or (end > len(self._text) and not self._ended):
            end = match.start()
        return self._cut(end), match[0]

    def _name(self, text: str) -> str | None:
        """The function that `text` calls, if it is a well-formed call."""
        call = parsed(text)
        if not call or not isinstance(name := call.get("name"), str) or name not in self._format.functions:
            return None
        if self._format.style == "bare" and ("description" in call or not call.keys() & {"parameters", "arguments"}):
            return None  # without a tag, an object that merely names or describes a function is an answer
        return None if arguments_of(call) is None else name

    def _begin(self, name: str, at: int) -> None:
        self.calls += 1
        self._only_calls |= self._format.answer is not None
        self._fragments.append(Fragment("call", name, self.calls - 1, at))

    def _send_until(self, kind: Kind, *tags: str) -> _Reading[str]:
        """Gives the first tag with the space before it, neither of which is sent; nothing if the reply ends first."""
        space: list[str] = []
        while True:
            start, tag = min(((at, tag) for tag in tags if (at := self._text.find(tag)) >= 0), default=(-1, ""))
            last = not tag and self._ended
            if not tag:
                start = len(self._text) if last else min(unfinished(self._text, each) for each in tags)
            words = self._cut(start if last else len(self._text[:start].rstrip(_SPACE)))
            if words or last:
                self._send(kind, "".join(space) + words)
                space.clear()
            space.append(self._cut(start - len(words)))
            if tag or last:
                return "".join(space) + self._cut(len(tag))
            yield

    def _hold_until(self, tag: str) -> _Reading[str]:
        """Gives all before the tag, or before the reply's end."""
        pieces = []
        while (start := self._text.find(tag)) < 0 and not self._ended:
            pieces.append(self._cut(unfinished(self._text, tag)))
            yield
        return "".join(pieces) + self._cut(len(self._text) if start < 0 else start)

    def _skip(self, characters: str) -> _Reading[str]:
        """Read as many of these characters as there are."""
        skipped = []
        while True:
            skipped.append(self._cut(len(self._text) - len(self._text.lstrip(characters))))
            if self._text or self._ended:
                return "".join(skipped)
            yield

    def _take(self, tag: str) -> _Reading[bool]:
        """Read the tag, if it comes next."""
        while len(self._text) < len(tag) and tag.startswith(self._text) and not self._ended:
            yield
        if self._cut_short and self._format.answer and tag.startswith(self._text):
            self._cut(len(tag))  # half a tag is not the start of the answer
        return self._text.startswith(tag) and bool(self._cut(len(tag)))

    def _cut(self, count: int) -> str:
        text, self._text = self._text[:count], self._text[count:]
        self._read += len(text)
        return text

    def _unread(self, text: str) -> None:
        self._text = text + self._text
        self._read -= len(text)

    def _send(self, kind: Kind, text: str) -> None:
        """`text` is what was read last."""
        if not text or (kind == "content" and self._only_calls):
            return
        if self._fragments and self._fragments[-1].kind == kind:
            text = self._fragments.pop().text + text
        self._fragments.append(
            Fragment(kind, text, self.calls - 1 if kind == "arguments" else 0, self._read - len(text))
        )
