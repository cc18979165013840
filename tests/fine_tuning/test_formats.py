"""What `dataset=jsonl` makes of a file, and which of its tokens are trained on."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data.loaders.token_loader import pack
from runner.data.sources.cache import Cache
from runner.data.sources.texts.formats import BadSampleError, recognise
from runner.data.sources.texts.jsonl import read_jsonl
from runner.data.sources.texts.rendering import Renderer
from runner.errors import RequestError, TrialWarning
from runner.spec.fine_tuning import HfOptions
from tests.support import spec_of
from tests.support.hf_models import chat, hf, save_tiny, tiny, tokenizer_of, write_jsonl

TWO_TURNS = chat("hi", "yes", "why", "so")
TWO_TURNS_SEEN = "<s><|user|>hi</s><|assistant|>[yes</s>]<|user|>why</s><|assistant|>[so</s>]"


def read(path, *overrides, kind="llama"):
    spec = spec_of(*hf(kind), "dataset=jsonl", f"dataset.path={path}", *overrides)
    return read_jsonl(spec.dataset, spec.model.hf, Cache(path.parent / "cache"))


def marked(ids, marks, tokenizer):
    """The text, with what is trained on in square brackets."""
    pieces = (
        f"[{tokenizer.decode([n])}]" if mark else tokenizer.decode([n])
        for n, mark in zip(ids, marks, strict=True)
    )
    return "".join(pieces).replace("][", "")


def seen(tmp_path, row, *overrides, kind="llama"):
    corpus = read(write_jsonl(tmp_path / "data.jsonl", [row]), *overrides, kind=kind)
    return marked(*corpus.tokens.sample(0), transformers.AutoTokenizer.from_pretrained(tiny(kind)))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a cat"}, "<s>[a cat</s>]"),
        ({"Text": "<s>a cat</s>", "id": 3}, "[<s>a cat</s>]"),
        ({"prompt": "what is it?", "completion": " a cat"}, "<s>what is it?[ a cat</s>]"),
        ({"prompt": "the ", "completion": "cat"}, "<s>the[ cat</s>]"),  # One token spans the prompt's end.
        ({"prompt": "2 = ", "completion": "2"}, "<s>2 =[ 2</s>]"),
        (
            {"prompt": "hi", "completion": "yes", "system": "be"},
            "<s><|system|>be</s><|user|>hi</s><|assistant|>[yes</s>]",
        ),
        (TWO_TURNS, TWO_TURNS_SEEN),
        ({"instruction": "why", "input": "", "output": "so", "history": [["hi", "yes"]]}, TWO_TURNS_SEEN),
        (
            {"instruction": "add", "input": "1", "output": "2", "system": "be", "text": "unused"},
            "<s><|system|>be</s><|user|>add\n1</s><|assistant|>[2</s>]",
        ),
        (
            {
                "conversations": [
                    {"from": role, "value": role[0]}
                    for role in ("human", "function_call", "observation", "gpt")
                ]
            },
            "<s><|user|>h</s><|assistant|>[f</s>]<|tool|>o</s><|assistant|>[g</s>]",
        ),
        (
            {"prompt": TWO_TURNS["messages"][:3], "completion": TWO_TURNS["messages"][3:]},
            TWO_TURNS_SEEN.replace("[yes</s>]", "yes</s>"),
        ),
        (
            {"messages": [each | {"weight": int(each["content"] != "so")} for each in TWO_TURNS["messages"]]},
            TWO_TURNS_SEEN.replace("[so</s>]", "so</s>"),
        ),
        (chat([{"type": "text", "text": "hi"}], "yes"), "<s><|user|>hi</s><|assistant|>[yes</s>]"),
    ],
)
def test_the_loss_falls_on_the_answers_and_their_end_with_one_bos(tmp_path, row, expected):
    assert seen(tmp_path, row) == expected


def test_the_user_can_choose_what_is_trained_on(tmp_path):
    assert seen(tmp_path, TWO_TURNS, "dataset.train_on=last_answer") == TWO_TURNS_SEEN.replace(
        "[yes</s>]", "yes</s>"
    )
    bare = TWO_TURNS_SEEN.replace("[", "").replace("]", "")
    assert seen(tmp_path, TWO_TURNS, "dataset.train_on=all") == f"[{bare}]"
    assert seen(tmp_path, {"prompt": "a", "completion": " b"}, "dataset.train_on=all") == "<s>[a b</s>]"


def test_a_model_without_a_template_learns_a_plain_one(tmp_path):
    expected = "User: hi\n\nAssistant:[ yes</s>]\n\nUser: why\n\nAssistant:[ so</s>]\n\n"
    assert seen(tmp_path, TWO_TURNS, kind="gpt2") == expected


def rendered(template, row):
    tokenizer = tokenizer_of("llama")
    tokenizer.chat_template = template
    renderer = Renderer(tokenizer)
    return marked(*next(renderer.tokenize([renderer.render(recognise(row))])), tokenizer)


def test_answers_are_found_where_a_template_treats_the_last_one_differently():
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ '(thought)' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}</s>;{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert rendered(template, TWO_TURNS) == "u:hi</s>;a:[yes</s>];u:why</s>;a:[(thought)so</s>];"


def test_a_template_that_rewrites_earlier_turns_is_not_guessed_at():
    template = (
        "{% for m in messages %}{{ 'last:' if m.role == 'user' and loop.revindex <= 2 }}"
        "{{ m.content }}</s>{% endfor %}"
    )
    with pytest.raises(BadSampleError, match=r"message 2 cannot be found.*train_on=all"):
        rendered(template, TWO_TURNS)


def test_a_template_may_close_its_last_answer_with_another_token():
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
        "{{ '</s>' if loop.last and m.role == 'assistant' else '<pad>' }}"
        "{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert rendered(template, TWO_TURNS) == "u:hi<pad>a:[yes<pad>]u:why<pad>a:[so</s>]"


def test_what_a_template_leaves_out_is_refused_or_counted(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
    calling = {"messages": [*chat("hi")["messages"], call], "tools": [{"name": "weather"}]}
    with pytest.raises(RequestError, match="cannot write tool calls"):
        seen(tmp_path, calling)
    assert seen(tmp_path, calling, kind="gpt2").count("weather") == 2
    with pytest.warns(TrialWarning) as caught:
        seen(tmp_path, TWO_TURNS | {"tools": calling["tools"], "context": "a", "id": 7})
    assert [str(each.message).partition(".")[0] for each in caught] == [
        "1 of the 1 samples lose their tools in the model's chat template",
        "1 of the 1 samples have a key 'context', which is not used",
    ]
    tokenizer = tokenizer_of("llama")
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    )
    render = Renderer(tokenizer).render
    assert "such as its reasoning" in render(recognise(chat("hi", "<think>hm</think>4"))).losses[0]
    with pytest.raises(BadSampleError, match="leaves out its message 1, of the system"):
        render(recognise(TWO_TURNS | {"system": "be brief"}))


def test_a_token_that_the_model_lacks_matters_only_if_it_occurs(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo := save_tiny(tmp_path / "model"))
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(repo)

    def count(text):
        spec = spec_of(
            "model=hf", f"model.repo={repo}", "dataset=jsonl", f"dataset.path={tmp_path / 'a.jsonl'}"
        )
        write_jsonl(spec.dataset.path, [{"text": text}])
        return len(read_jsonl(spec.dataset, spec.model.hf, Cache(tmp_path)).tokens)

    assert count("a cat") == 1
    with pytest.raises(RequestError, match="which the model lacks"):
        count("an <image>")


def test_samples_that_are_cut_or_empty_are_counted_on_every_read(tmp_path):
    rows = [chat("hi", "yes"), chat("hi", "x" * 50), chat("x" * 50, "yes"), chat("hi", " "), {"text": None}]
    path = write_jsonl(tmp_path / "data.jsonl", rows)
    for _ in range(2):
        with pytest.warns(TrialWarning) as caught:
            corpus = read(path, "dataset.context=40")
        assert len(corpus.tokens) == 2
        assert corpus.tokens.lengths.max() == 40
        cut, cut_off, empty = (str(each.message) for each in caught)
        assert cut.startswith("1 of the 5 samples are cut to dataset.context=40") and cut.endswith("line 2.")  # noqa: PT018
        assert cut_off.startswith("1 of the 5 samples are left out") and cut_off.endswith("line 3.")  # noqa: PT018
        assert empty.startswith("2 of the 5 samples are left out") and empty.endswith("line 4.")  # noqa: PT018


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a', "is not JSON"),
        ('"a"', "is not a JSON object"),
        ('{"question": "a"}', "it has 'question'. Give it a value for text"),
        ('{"prompt": "a"}', "lacks 'completion'"),
        ('{"prompt": "a", "completion": 4}', "'completion' is 4. Write it as text"),
        ('{"messages": "a"}', "'messages' is not a list"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "the role 'bot'"),
        ('{"messages": [{"role": "user"}]}', "lacks 'content'"),
        ('{"text": "a\\ud83d"}', "half of an escaped pair"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(RequestError, match=f"data.jsonl, line 3.*{cause}"):
        read(tmp_path / "data.jsonl")


ROWS = [{"text": "café\u2028one"}, {"text": "two"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        (LINES.encode("utf-8-sig").replace(b"\n", b"\n\xef\xbb\xbf", 1)).rstrip(),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["bom", "utf-16", "windows", "joined files", "one list"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_tokens(tmp_path, content):
    (tmp_path / "saved.jsonl").write_bytes(content)
    clean = read(write_jsonl(tmp_path / "clean.jsonl", ROWS))
    assert read(tmp_path / "saved.jsonl").tokens.ids.tolist() == clean.tokens.ids.tolist()


def test_a_file_is_tokenised_once_until_it_changes(tmp_path, monkeypatch):
    loads, load = [], HfOptions.tokenizer
    monkeypatch.setattr(HfOptions, "tokenizer", lambda self: loads.append(self) or load(self))
    path = write_jsonl(tmp_path / "data.jsonl", ROWS)
    assert (
        len(read(path).tokens) == len(read(path, "dataset.pack=false", "dataset.val_share=0.5").tokens) == 2
    )
    assert len(loads) == 1
    assert len(read(write_jsonl(path, ROWS * 2)).tokens) == 4


def test_a_folder_gives_its_own_parts(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "valid.jsonl", ROWS[:1])
    with pytest.raises(RequestError, match=r"has no train\.jsonl"):
        read(folder)
    write_jsonl(folder / "Train.jsonl", ROWS)
    write_jsonl(folder / "test.jsonl", ROWS)
    parts = {part: rows.tolist() for part, rows in read(folder).parts.items()}
    assert parts == {"train": [0, 1], "val": [2], "test": [3, 4]}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_keeps_each_sample_once_and_leaves_no_two_rows_that_fit_into_one(lengths):
    rows = pack(np.array(lengths), 20)
    filled = sorted(sum(lengths[sample] for sample in row) for row in rows)
    assert sorted(sample for row in rows for sample in row) == list(range(len(lengths)))
    assert filled[-1] <= 20
    assert len(rows) == 1 or filled[0] + filled[1] > 20
