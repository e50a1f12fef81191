"""Reads prompts and answers from a JSON Lines file, or from a JSON array."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

EXAMPLE = '{"input_text": "...", "output_json": {...}}'
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Not str.splitlines, which also splits at characters that JSON strings may hold.
_LINE_END = re.compile(r"\r\n|\r|\n")


class DataError(Exception):
    """The data cannot be used. The message says where and why."""


class Record(NamedTuple):
    prompt: str
    answer: str


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise DataError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise DataError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    return text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} stands twice in one object")
    return fields


def _parse(line: str) -> Record:
    if line == "{":
        raise ValueError("a record that is spread over several lines")
    try:
        fields = json.loads(line, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno} ({error.msg})") from None
    return _record(fields)


def _record(fields: Any) -> Record:
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    for name in ("input_text", "output_json"):
        if fields.get(name) is None:
            raise ValueError(f'no "{name}"')
    prompt, answer = fields["input_text"], fields["output_json"]
    if not isinstance(prompt, str):
        raise ValueError('"input_text" is not a string')
    if not isinstance(answer, str):
        answer = json.dumps(answer, ensure_ascii=False)
    if not answer.strip():
        raise ValueError('"output_json" is empty')
    if re.search("[\ud800-\udfff]", prompt + answer):
        raise ValueError("half of a surrogate pair, which is no character")
    return Record(prompt, answer)


def _read_array(path: Path, text: str) -> list[Record]:
    try:
        items = json.loads(text, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} starts as a JSON array, but is not one: {error}.") from None
    records = []
    for number, fields in enumerate(items, start=1):
        try:
            records.append(_record(fields))
        except ValueError as error:
            raise DataError(
                f"{path}, record {number}: {error}. Each record must be like {EXAMPLE}."
            ) from None
    return records


def _read_lines(path: Path, whole: str) -> list[Record]:
    records = []
    for number, line in enumerate(_LINE_END.split(whole), start=1):
        # Files that were joined have a byte-order mark on more lines than the first.
        if text := line.lstrip("\ufeff").strip():
            try:
                records.append(_parse(text))
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{path}, line {number}: {error}. Each line must be like {EXAMPLE}."
                ) from None
    return records


def read_records(path: Path) -> list[Record]:
    text = _decode(path).lstrip("\ufeff")
    records = (_read_array if text.lstrip().startswith("[") else _read_lines)(path, text)
    if not records:
        raise DataError(f"{path} has no records. Each line must be like {EXAMPLE}.")
    return records
