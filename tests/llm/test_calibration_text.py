import json

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.llm import calibration_text, documents
from tests.llm import tiny_model

CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "good day"}]


@pytest.fixture
def model(tmp_path):
    return jq.llm.load(tiny_model.write(tmp_path / "model", tiny_model.TEMPLATE))


def words(count, seed=0):
    """Its letters do not follow one another so in any built-in text."""
    return "".join(np.random.default_rng(seed).choice(list("qxzj"), count))


def written(path, contents):
    path.write_bytes(contents.encode())
    return path


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt", "DATA.JSON"])
def test_json_lines_are_read_as_their_texts_and_conversations(name, tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("hel", "lo")]}]
    records = [{"text": "a\u2028b", "id": 1}, {"messages": CHAT}, {"messages": parts}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    want = ["a\u2028b", CHAT, CHAT[:1]]
    assert documents.read(written(tmp_path / name, f"\ufeff{lines}\r\n")) == want
    assert documents.read(written(tmp_path / "list.json", json.dumps(records, indent=2))) == want


@pytest.mark.parametrize("contents", ['{"id": 1}\n{"id": 2}', "[1] A footnote.", "{ a brace"])
def test_other_text_stays_text(contents, tmp_path):
    assert documents.read(written(tmp_path / "notes.txt", contents)) == [contents]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not JSON"),
        ('{"prompt": "a"}', 'is not an object with "text"'),
        ('{"text": 3}', 'is not an object with "text"'),
        ('{"messages": [{"from": "human"}]}', 'has a message with no "role"'),
        ('{"text": "\\ud800"}', "is not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    with pytest.raises(ValueError, match=f"Line 3 of .* {message}"):
        documents.read(written(tmp_path / "data.jsonl", f'{{"text": "a"}}\n\n{line}'))


def test_conversations_take_the_models_template_and_short_ones_are_joined(model):
    (window,) = calibration_text.windows_of(model, [CHAT, "the end"], 40)
    assert model.tokenizer.decode(window.tolist()) == "user, hello\nassistant, good day\nthe end\n"


def test_a_users_text_is_mixed_with_ours_and_some_is_held_out(model, tmp_path):
    texts = calibration_text.choose(model, written(tmp_path / "a.txt", words(2_000_000)))
    calibrating, held = ([model.tokenizer.decode(w.tolist()) for w in part] for part in texts[:2])
    assert texts.calibration.shape == (16, 256)
    assert sum(set(window) <= set("qxzj\n") for window in calibrating) == 8
    assert len(held) == 4
    assert all(set(window) <= set("qxzj\n") and window not in calibrating for window in held)


@pytest.mark.parametrize("contents", ["", words(1500), words(256) * 100], ids=len)
def test_too_little_text_is_refused(contents, model, tmp_path):
    with pytest.raises(ValueError, match=r"too short to calibrate on.*2,048 are needed"):
        calibration_text.choose(model, written(tmp_path / "a.txt", contents))


def test_each_window_has_the_start_token(model):
    first = {"SpecialToken": {"id": "?", "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokens = {"?": {"id": "?", "ids": [31], "tokens": ["?"]}}
    adding = {"type": "TemplateProcessing", "single": [first, a], "pair": [first, a, b]}
    path = model.path / "tokenizer.json"
    changes = {"post_processor": adding | {"special_tokens": tokens}}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert calibration_text.windows_of(model, ["abcd"], 3).tolist()[:2] == [[31, 0, 1], [31, 2, 3]]
    texts = calibration_text.choose(model)
    assert {*texts.calibration[:, 0], *texts.held_out[:, 0]} == {31}


def test_more_tokens_add_to_the_default_ones(model):
    usual, more = (calibration_text.choose(model, None, n).calibration for n in (4096, 16384))
    assert (usual.size, more.size) == (4096, 16384)
    np.testing.assert_array_equal(usual, more[: len(usual)])
    assert len(np.unique(more, axis=0)) == len(more)
