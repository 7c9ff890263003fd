import io
import json
import os
import subprocess
import sys

import jax
import pytest

import jaxquant as jq
from jaxquant import cli
from jaxquant.cli import compilation_cache
from tests.llm import tiny_chat_model
from tests.llm.tiny_chat_model import END, START, conversation, greedy, shown, spelled
from tests.peers.samples import SAMPLES

GREEDY = "--temperature", 0, "--tokens", 4


def write(folder, *args, **changes):
    return tiny_chat_model.write(folder, *args, max_position_embeddings=48, **changes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jq.llm.load(write(tmp_path_factory.mktemp("model")))


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        cli.main(list(map(str, arguments)))
        return capsys.readouterr()

    return run


def replies(model, *turns):
    contents = []
    for turn in turns:
        contents.append(spelled(turn))
        contents.append(greedy(model, conversation(*contents), 4, END))
    return "".join(shown(reply) + "\n" for reply in contents[1::2])


def test_run_continues_a_base_models_text_and_stops_at_the_end_token(model, tmp_path, run):
    base, new = write(tmp_path / "base", None), greedy(model, [START, *spelled("abc")], 4)
    arguments = "run", base, "--prompt", "abc", *GREEDY
    out, err = run(*arguments)
    assert out == run(*arguments, "--cache", "int8").out == f"abc{shown(new)}\n"
    assert "Raise --tokens" in err
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, new[2]]}))
    assert run(*arguments) == (f"abc{shown(new[: new.index(new[2])])}\n", "")


def test_run_answers_a_question_unless_it_is_raw(model, run):
    arguments = "run", model.path, "--prompt", "abc", *GREEDY
    assert run(*arguments).out == replies(model, "abc")
    assert run(*arguments, "--raw").out == f"abc{shown(greedy(model, [START, 0, 1, 2], 4))}\n"
    prompt = [START, *spelled("s be"), END, *conversation(spelled("abc"))[1:]]
    assert run(*arguments, "--system", "be").out == shown(greedy(model, prompt, 4, END)) + "\n"


def test_a_base_model_that_comes_with_a_template_continues_the_text(tmp_path, run):
    base = write(tmp_path / "base", settings={"eos_token": "<s>"})
    out, err = run("run", base, "--prompt", "abc", *GREEDY)
    assert out.startswith("abc") and "seems to be a base model" in err


def test_the_seed_decides_the_sample(model, run):
    arguments = "run", model.path, "--raw", "--prompt", "abc", "--tokens", 9
    a, b, c = (run(*arguments, "--seed", seed).out for seed in (1, 1, 2))
    assert a == b != c
    assert run(*arguments, "--top-p", 1e-9).out == run(*arguments, "--temperature", 0).out


def test_a_pipe_gets_utf_8_in_any_locale(model, run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    run("run", model.path, "--raw", "--prompt", "aé", *GREEDY)
    assert written.getvalue().startswith("aé".encode())


def test_a_full_context_is_reported(model, run):
    assert "context is full" in run("run", model.path, "--raw", "--prompt", "a" * 44).err


@pytest.mark.parametrize("piped", [b"hi\nok\n", b"\xef\xbb\xbfhi\r\n\r\nok"])
def test_each_line_of_a_pipe_is_a_turn(piped, model, run, monkeypatch):
    reply, turns = jq.llm.chat.Chat.reply, []
    monkeypatch.setattr(jq.llm.chat.Chat, "reply", lambda c, t: turns.append(t) or reply(c, t))
    assert run("chat", model.path, *GREEDY, piped=piped).out == replies(model, "hi", "ok")
    assert turns == ["hi", "ok"]


def test_a_turn_that_is_too_long_is_left_out(model, run, capsys):
    with pytest.raises(SystemExit, match="1"):
        run("chat", model.path, *GREEDY, piped=b"hi\n" + b"a" * 48 + b"\nok\n")
    out, err = capsys.readouterr()
    assert out == replies(model, "hi", "ok") and "context of 48" in err


def test_at_a_terminal_ctrl_c_stops_only_the_reply(model, capsys, monkeypatch):
    sample, calls, typed = jq.llm.generation.Sampler.draw_later, iter(range(99)), ["hi", "ok"]

    def interrupted(sampler, logits):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return sample(sampler, logits)

    def read(prompt):
        if not typed:
            raise EOFError
        return typed.pop(0)

    monkeypatch.setattr(jq.llm.generation.Sampler, "draw_later", interrupted)
    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    cli.main(["chat", str(model.path), *map(str, GREEDY)])
    first = greedy(model, conversation(spelled("hi")), 2)
    second = greedy(model, conversation(spelled("hi"), first, spelled("ok")), 4, END)
    assert capsys.readouterr().out == f"{shown(first)}\n{shown(second)}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run GPTQ --prompt a", r"tokenizer\.json"),
        ("run CHAT --prompt=", "prompt is empty"),
        ("run CHAT --prompt a\udcff", "not UTF-8"),
        ("run CHAT --prompt a --cache nvfp4", "A cache cannot be in nvfp4"),
        ("run CHAT --prompt a --raw --system b", "no place for --system"),
        (f"run CHAT --prompt {'a' * 48}", "54 tokens.* context of 48"),
        (f"run BASE --prompt {'a' * 47}", "48 tokens.* context of 48"),
        ("run BASE --prompt a --system b", "no chat template"),
        ("chat BASE", "no chat template"),
        ("chat CHAT", "not UTF-8"),
    ],
)
def test_bad_input_gives_one_line(arguments, message, model, tmp_path, run, capsys, monkeypatch):
    monkeypatch.setattr(jq.llm.generation, "Generator", None)  # Nothing slow comes first.
    paths = {"CHAT": model.path, "BASE": write(tmp_path / "base", None), "GPTQ": SAMPLES / "gptq"}
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{message}[^\n]*$"):
        run(*(paths.get(word, word) for word in arguments.split()), piped="hi".encode("utf-16"))
    assert not capsys.readouterr().out


@pytest.fixture
def no_cache_of_the_user():
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


@pytest.mark.usefixtures("no_cache_of_the_user")
def test_a_damaged_program_is_replaced_without_a_word(programs):
    def start():
        with compilation_cache.enabled():
            assert jax.jit(lambda x: x + 1)(2) == 3
        return list(programs.iterdir())

    file = next(file for file in start() if "lambda" in file.name)
    assert programs.stat().st_mode & 0o777 == 0o700
    assert jax.config.jax_compilation_cache_dir is None
    file.write_bytes(b"half")
    assert file in start() and file.read_bytes() != b"half"


@pytest.mark.usefixtures("no_cache_of_the_user")
@pytest.mark.parametrize("case", ["the user's own", "cannot be made", "open to others"])
def test_where_our_cache_folder_is_not_used(case, programs, tmp_path):
    own = str(tmp_path / "own") if case == "the user's own" else None
    jax.config.update("jax_compilation_cache_dir", own)
    if case == "cannot be made":
        programs.parents[1].write_text("")
    if case == "open to others":
        programs.mkdir(parents=True)
        programs.chmod(0o777)
    with compilation_cache.enabled():
        assert jax.config.jax_compilation_cache_dir == own


@pytest.mark.slow
def test_a_second_start_compiles_nothing(model, tmp_path):
    small = tmp_path / "small"
    cli.main(["quantize", str(model.path), str(small), "--format", "int8"])
    program = (
        "import jax; from jaxquant.cli import main\n"
        "jax.monitoring.register_event_listener(lambda name, **_: print(name)); main()"
    )
    command = [sys.executable, "-c", program, "chat", small, "--tokens", "4"]
    environment = {name: a for name, a in os.environ.items() if "JAX_" not in name}
    first, second = (
        subprocess.run(
            command, input=b"hi", env=environment, capture_output=True, check=True
        ).stdout
        for _ in range(2)
    )
    assert first.count(b"cache_misses") == second.count(b"cache_hits") > 0
    assert b"cache_misses" not in second
