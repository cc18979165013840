"""The ways in which people write down a sample for a language model, recognised by their keys."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.common.encoding import file_encoding
from runner.common.text import some_of
from runner.errors import RequestError

# The keys of each format, by the one that shows it. The first that a row has decides.
_USED = {
    "messages": ("messages", "system", "tools"),
    "conversations": ("conversations", "system", "tools"),
    "instruction": ("instruction", "input", "output", "history", "system", "tools"),
    "prompt": ("prompt", "completion", "system", "tools"),
    "text": ("text",),
}
KEYS = tuple(_USED)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}

Message = dict[str, Any]


class BadSampleError(Exception):
    """The message says what is wrong and how to mend it. It does not say where."""


@dataclass(frozen=True)
class Completion:
    """A plain text is the completion of an empty prompt."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    # Which of the messages are to be learned.
    answers: list[int]
    tools: list[Any] | None = None


def read_rows(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each object with its place. Alpaca and ShareGPT often come as one JSON list, which is taken too."""
    number = 0
    try:
        with path.open(encoding=file_encoding(path)) as file:
            for number, line in enumerate(file, start=1):
                line = line.removeprefix("\ufeff")
                if number == 1 and line.lstrip().startswith("["):
                    items = enumerate(_parse(line + file.read(), path, 1), start=1)
                    yield from (_checked(f"{path}, item {n}", item) for n, item in items)
                elif line.strip():
                    yield _checked(f"{path}, line {number}", _parse(line.rstrip(), path, number))
    except UnicodeError:
        raise RequestError(f"{path} changes its encoding after line {number}. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Make it readable.") from None


def recognise(row: Mapping[str, Any], needs_answer: bool = True) -> Completion | Chat:
    given = _by_key(row)
    if not needs_answer:
        given = {"completion": [] if isinstance(given.get("prompt"), list) else "", "output": ""} | given
    system = [("system", _text(given, "system"))] if given.get("system") else []
    match _format_of(given):
        case "messages" | "conversations" as key:
            return _chat(_turns(system) + _messages(given, key), 0, given)
        case "prompt" if isinstance(given["prompt"], list):
            prompt = _turns(system) + _messages(given, "prompt")
            return _chat(prompt + _messages(given, "completion"), len(prompt), given)
        case "prompt" if system:
            turns = [("user", _text(given, "prompt")), ("assistant", _text(given, "completion"))]
            return _chat(_turns(system + turns), 0, given)
        case "prompt":
            return Completion(_text(given, "prompt"), _text(given, "completion"))
        case "instruction":
            return _chat(_turns(system + _alpaca(given)), 0, given)
    if "text" in given or "text" in row:
        return Completion("", _text({"text": ""} | given, "text"))
    raise BadSampleError(
        f"it has {some_of([repr(key) for key in row]) or 'no keys'}. Give it a value for text; prompt and "
        "completion; messages; instruction and output; or conversations"
    )


def unused_keys(row: Mapping[str, Any]) -> list[str]:
    """Those that hold text which the row's format has no place for."""
    given = _by_key(row)
    used = _USED[_format_of(given)]
    return [
        key for key, value in given.items() if key not in used and value and isinstance(value, str | list)
    ]


def _by_key(row: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items() if value is not None}


def _format_of(given: Mapping[str, Any]) -> str:
    """The key that shows it. Many files have a `text` beside the keys that it was made from."""
    is_incomplete = "text" in given and "completion" not in given
    return next((key for key in KEYS if key in given and not (key == "prompt" and is_incomplete)), "text")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = (
            first_line + error.lineno - 1,
            f"{error.msg.removesuffix(' at')} at column {error.colno}",
        )
    except (ValueError, RecursionError):
        line, cause = first_line, "it is nested too deeply, or has too long a number"
    raise RequestError(f"{path}, line {line} is not JSON: {cause}. Write one whole object in each line.")


def _checked(place: str, row: object) -> tuple[str, Mapping[str, Any]]:
    if not isinstance(row, dict):
        raise RequestError(f'{place} is not a JSON object. Write it as {{"text": "..."}}, for example.')
    return place, row


def _text(given: Mapping[str, Any], key: str) -> str:
    if key not in given:
        raise BadSampleError(f"it lacks '{key}'. Add it")
    value = given[key]
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(part, "text") for part in value)
    if not isinstance(value, str):
        raise BadSampleError(f"'{key}' is {value!r:.40}. Write it as text, in double quotes")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadSampleError(
            f"'{key}' has half of an escaped pair such as \\ud83d\\ude00. Remove it"
        ) from None
    return value


def _messages(given: Mapping[str, Any], key: str) -> list[Message]:
    turns = given.get(key)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadSampleError(
            f"""'{key}' is not a list like [{{"role": "user", "content": "Hi"}}]. Make it one"""
        )
    return list(map(_message, turns))


def _message(turn: Mapping[str, Any]) -> Message:
    turn = {str(key).lower(): value for key, value in turn.items() if value is not None}
    role = turn.pop("role", None) or turn.pop("from", None)
    if str(role).lower() not in _ROLES:
        raise BadSampleError(f"a message has the role {role!r:.40}. Use system, user, assistant or tool")
    key = "value" if "value" in turn else "content"
    content = "" if key not in turn and "tool_calls" in turn else _text(turn, key)
    return turn | {"role": _ROLES[str(role).lower()], "content": content}


def _alpaca(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    history = given.get("history", [])
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadSampleError("""'history' is not a list like [["Hi", "Hello"]]. Make it one""")
    question = "\n".join(_text(given, key) for key in ("instruction", "input") if given.get(key, "") != "")
    pairs = [*history, (question, _text(given, "output"))]
    return [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]


def _turns(turns: list[tuple[str, str]]) -> list[Message]:
    return [_message({"role": role, "content": content}) for role, content in turns]


def _chat(messages: list[Message], first_trained: int, given: Mapping[str, Any]) -> Chat:
    answers = [
        number
        for number, message in enumerate(messages)
        if number >= max(first_trained, 1)
        and message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    tools = given.get("tools") or None
    try:
        return Chat(messages, answers, json.loads(tools) if isinstance(tools, str) else tools)
    except ValueError:
        raise BadSampleError("'tools' is not a JSON list. Make it one") from None
