"""Reads a file of texts or conversations: plain text, or JSON lines."""

import json
from pathlib import Path
from typing import Any

from jaxquant.llm import text
from jaxquant.llm.chat_template import Message

Document = str | list[Message]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_EXPECTED = 'an object with "text", or with "messages" that each have a "role" and a "content"'


def read(path: Path) -> list[Document]:
    """A file of another name is JSON lines too, if its first line is such a record."""
    whole = text.read(path)
    first_line = whole.lstrip().partition("\n")[0]
    if path.suffix.lower() not in _JSON_SUFFIXES and not _is_record(first_line):
        return [whole]
    return list(_records(whole, path).values())


def read_records(path: Path) -> dict[str, Document]:
    """Those of JSON lines, each under a name such as "Line 3 of data.jsonl"."""
    return _records(text.read(path), path)


def _records(whole: str, path: Path) -> dict[str, Document]:
    if whole.lstrip().startswith("["):
        items = enumerate(_parsed(whole, str(path)), 1)
        named = ((f"Item {number} of {path}", item) for number, item in items)
        return {name: _document(item, name) for name, item in named}
    # Unlike `splitlines`, this does not cut at the separators that JSON allows within a string.
    lines = {f"Line {number} of {path}": line for number, line in enumerate(whole.split("\n"), 1)}
    return {
        name: _document(_parsed(line, name), name) for name, line in lines.items() if line.strip()
    }


def _is_record(line: str) -> bool:
    try:
        _document(json.loads(line), "")
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(source: str, name: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON ({error}). Each line must be {_EXPECTED}.") from None


def _document(record: Any, name: str) -> Document:
    match record:
        case {"messages": [_, *_] as messages}:
            return [_message(message, name) for message in messages]
        case {"text": str(words)}:
            return text.checked(name, words)
    raise ValueError(f"{name} is not {_EXPECTED}: {json.dumps(record):.60}")


def _message(message: Any, name: str) -> Message:
    match message:
        case {"role": str(), "content": str(content)}:
            pass
        case {"role": str(), "content": list(parts)} if all(map(_is_text_part, parts)):
            content = "".join(part["text"] for part in parts)
        case {"role": str(), "tool_calls": [_, *_]}:
            content = ""
        case _:
            raise ValueError(f'{name} has a message with no "role" or no text for its "content".')
    return message | {"content": text.checked(name, content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
