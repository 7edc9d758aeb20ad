"""YAML, read strictly: a key may not come twice, and numbers are decimal, as in YAML 1.2."""

import re
from pathlib import Path
from typing import Any

import yaml

from engine.errors import DegasError

MAX_BYTES = 2**16
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_HINTS = {"\t": "indent with spaces, not tabs", "```": "remove the Markdown fence"}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Checked here, before merges (`<<`) bring keys that may rightly be given again."""
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise DegasError(
                        f"the key {key.value[:80]!r} is given twice, on lines {lines[key.value]} and {line}"
                    )
                lines[key.value] = line
                if key.value == "revision" and value.tag in (_INT, _FLOAT):  # 0123456 and 12e4567 are commits
                    value.tag = self.DEFAULT_SCALAR_TAG
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?[0-9]+(_[0-9]+)*", value):
            return _INT
        if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
            return _FLOAT
        return self.DEFAULT_SCALAR_TAG if tag in (_INT, _FLOAT) or tag.endswith(":timestamp") else tag


_Loader.add_constructor(_INT, lambda loader, node: int(node.value))  # PyYAML would read 010 as 8


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DegasError(f"cannot be read ({error.strerror})") from None
    if len(data) > MAX_BYTES:
        raise DegasError(f"has over {MAX_BYTES:,} bytes, too many for a file of settings")
    try:
        text = yaml.reader.Reader(data).prefix(len(data)).rstrip("\0")
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        fault = "has a control character" if error.encoding == "unicode" else f"is not {error.encoding.upper()}"
        raise DegasError(f"line {line} {fault}; save the file as plain text in UTF-8") from None
    return load(text)


def load(text: str) -> Any:
    """Raises DegasError, which never quotes a line: it may be the one with the API key."""
    for number, line in enumerate(text.splitlines()):
        # Pasted from a web page, it looks like a space but becomes part of a key or a name.
        if "\xa0" in line.partition("#")[0]:
            raise DegasError(f"line {number + 1} has a no-break space; replace it with a plain one")
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[number : number + 1])
        problem = "put the key in quotes" if _is_of_the_keys(text.splitlines()[: number + 1]) else error.problem
        problem = next((hint for character, hint in _HINTS.items() if character in line), problem)
        raise DegasError(f"line {number + 1} is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise DegasError(f"line {text[: error.position].count(chr(10)) + 1} has a control character") from None
    except (ValueError, ArithmeticError, TypeError, LookupError, AttributeError, RecursionError):
        raise DegasError("a value does not fit its tag, or is too long or nested too deeply") from None
    if len(documents) > 1:
        raise DegasError(f"has {len(documents)} documents, divided by ---, but must have one")
    return documents[0] if documents else None


def _is_of_the_keys(lines: list[str]) -> bool:
    """Whether the last line may hold an API key: it or the last one before it that begins a setting names them."""
    starts = [line for line in lines if re.match(r"[\w-]+ *:", line)]
    return any(re.search("api.key", line, re.IGNORECASE) for line in starts[-1:] + lines[-1:])
