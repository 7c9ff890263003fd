import json

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.llm.finetuning import batches, examples
from jaxquant.llm.finetuning.examples import Example
from tests.llm import tiny_chat_model
from tests.llm.tiny_chat_model import END, LETTERS


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]}


def spelled(example):
    """A learned letter is a capital. `^` is the start, and the end is `.`, or `!` if learned."""
    shown = (("^", "^"), (".", "!"))
    forms = [*((letter, letter.upper()) for letter in LETTERS), *shown]
    return "".join(forms[token][int(learned)] for token, learned in zip(*example, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(*records, length=64, template=tiny_chat_model.TEMPLATE):
        folder = tiny_chat_model.write(tmp_path / "model", template, eos_token_id=END)
        lines = (own if isinstance(own, str) else json.dumps(own) for own in records)
        (path := tmp_path / "data").write_text("\r\n".join(lines), encoding="utf-8-sig")
        return examples.read(jq.llm.load(folder), path, length)

    return read


def test_only_replies_and_their_ends_are_learned(read):
    data = read(chat("hi", "ho", "so", "no", "last"), "", {"text": "plain"})
    assert list(map(spelled, data.training)) == ["^u hi.a HO!u so.a NO!", "^PLAIN!"]


def test_a_spelled_control_token_stays_text(read):
    data = read(chat("<|e|>", "<s>"), {"text": "a<|e|>"})
    assert list(map(spelled, data.training)) == ["^u <|e|>.a <S>!", "^A<|E|>!"]


def test_each_reply_is_its_own_example_if_the_template_rewrites_earlier_ones(read):
    hides_thoughts = "{{ m.content if loop.last else m.content.split('/')[-1] }}<|e|>\n"
    template = tiny_chat_model.TEMPLATE.replace("{{ m.content }}<|e|>", hides_thoughts)
    data = read(chat("hi", "hm/ho", "so", "eh/no"), template=template)
    want = ["^u hi.\na HM/HO!", "^u hi.\na ho.\nu so.\na EH/NO!"]
    assert list(map(spelled, data.training)) == want


def test_a_reply_follows_the_prompt_of_a_chat_if_the_template_changes_that(read):
    instructs = "{{ 'be brief ' if loop.last and m.role == 'user' }}{{ m.content }}"
    template = tiny_chat_model.TEMPLATE.replace("{{ m.content }}", instructs)
    data = read(chat("hi", "ah", "so", "no"), template=template)
    want = ["^u be brief hi.a AH!", "^u hi.a ah.u be brief so.a NO!"]
    assert list(map(spelled, data.training)) == want


def test_long_examples_are_cut_and_counted(read):
    data = read(chat("hi", "ho"), chat("hi", "hohoho"), chat("hihihi", "ho"), length=11)
    assert list(map(spelled, data.training)) == ["^u hi.a HO!", "^u hi.a HOH"]
    assert (data.cut, data.left_out) == (2, 1)


def test_no_copy_of_a_held_out_example_is_trained_on(read):
    data = read(*({"text": "a" * (1 + i % 40)} for i in range(120)))
    training, held_out = (set(map(spelled, own)) for own in (data.training, data.held_out))
    assert (len(data.training), len(held_out)) == (114, 2)
    assert not training & held_out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'text': 1}", "is not JSON"),
        ({"prompt": "hi"}, 'not an object with "text"'),
        ({"text": ""}, "too short"),
        (chat("hi"), "no 'assistant' answers.*It has 'user'"),
        ({"messages": [{"role": "user"}]}, "no text for its"),
    ],
)
def test_a_bad_line_is_named(line, message, read):
    with pytest.raises(ValueError, match=f"Line 3 of .*{message}"):
        read({"text": "fine"}, "", line)


def test_a_file_that_teaches_nothing_is_refused(read):
    with pytest.raises(ValueError, match="nothing to train on: it is empty"):
        read()
    with pytest.raises(ValueError, match="no reply starts within 4 tokens"):
        read(chat("hi", "ho"), length=4)


def test_a_conversation_needs_a_template(read):
    with pytest.raises(ValueError, match=r"Line 1 .*no chat template"):
        read(chat("hi", "ho"), template=None)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_pass_packs_every_example_once_and_tightly(devices):
    lengths = np.random.default_rng(0).integers(2, 300, 500)
    given = [Example(np.full(n, i + 1), np.arange(n) > 0) for i, n in enumerate(lengths)]
    shape = batches.shape_for(examples.Dataset(given, [], 0, 0, ""), 2048, devices)
    assert shape == (4 * devices, 512)
    each = [batches.as_arrays(rows, shape) for rows in batches.one_pass(given, shape, 0)]
    tokens, is_learned, texts = map(np.concatenate, zip(*each, strict=True))
    np.testing.assert_array_equal(np.bincount(tokens.ravel())[1:], lengths)
    assert is_learned.sum() == (lengths - 1).sum()
    np.testing.assert_array_equal(np.diff(texts) != 0, np.diff(tokens) != 0)
    assert (tokens != 0).mean() > 0.85
