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
    # Unlike `splitlines`, this does not cut at the separators that JSON allows within a string.
    lines = [(number, line) for number, line in enumerate(whole.split("\n"), 1) if line.strip()]
    if path.suffix.lower() not in _JSON_SUFFIXES and not (lines and _is_record(lines[0][1])):
        return [whole]
    if whole.lstrip().startswith("["):
        records = enumerate(_parsed(whole, str(path)), 1)
        return [_document(record, f"Item {number} of {path}") for number, record in records]
    named = ((f"Line {number} of {path}", line) for number, line in lines)
    return [_document(_parsed(line, name), name) for name, line in named]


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
