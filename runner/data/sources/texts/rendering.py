"""From a sample to the text that a language model sees, and to the tokens that it is trained on."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from runner.common.text import first_line
from runner.data.sources.texts.formats import BadSampleError, Chat, Completion, Message
from runner.data.sources.texts.tokens import Sample
from runner.errors import RequestError

# For a base model, which has no chat template. It needs no token that the model does not know.
PLAIN_TEMPLATE = (
    "{{ 'Tools: ' + tools | tojson + '\\n\\n' if tools }}"
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ ' ' + message.content if message.content }}"
    "{{ ' ' + message.tool_calls | tojson if message.tool_calls }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_PROBE = "Zebra"
# A template may trim or escape a message, so only its end is looked for.
_TAIL = 20


class Rendered(NamedTuple):
    text: str
    # Where the characters that are trained on begin and end. An empty sample has none.
    spans: list[tuple[int, int]]
    # A chat template writes the special tokens itself, so the tokenizer must not add them again.
    is_chat: bool
    # What the chat template left out, as in "lose their tools".
    losses: tuple[str, ...] = ()


class Renderer:
    def __init__(self, tokenizer: Any, train_on: str = "answers") -> None:
        if tokenizer.eos_token is None:
            raise RequestError(
                "The model has no end token, so it cannot learn to continue text. Choose a causal language "
                "model, or classify with dataset=table dataset.text=COLUMN."
            )
        if not tokenizer.is_fast:
            raise RequestError(
                "The model's tokenizer does not say where its tokens lie in a text, so the answers cannot be "
                "marked. Choose a model that has a tokenizer.json."
            )
        self.tokenizer, self._train_on = tokenizer, train_on
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        tokenizer.chat_template = tokenizer.chat_template or "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE

    @property
    def has_plain_template(self) -> bool:
        return str(self.tokenizer.chat_template).endswith(PLAIN_TEMPLATE)

    @cached_property
    def closers(self) -> list[str]:
        """The special tokens with which the template ends an answer. The last answer may have its own."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        pattern = "|".join(map(re.escape, [*special, self.tokenizer.eos_token]))
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PROBE}] * 2
        before, _, after = self._apply(turns, None).rpartition(_PROBE)
        if not (last := re.search(pattern, after)):
            return []
        earlier = re.search(pattern, before.partition(_PROBE)[2].partition("Hi")[0])
        return list(dict.fromkeys([last[0], *([earlier[0]] if earlier else [])]))

    @property
    def stops(self) -> list[int]:
        """The tokens that end an answer."""
        return [self.tokenizer.eos_token_id, *self.tokenizer.convert_tokens_to_ids(self.closers)]

    def render(self, sample: Completion | Chat) -> Rendered:
        if isinstance(sample, Completion):
            text = (sample.prompt + sample.completion).removesuffix(self.tokenizer.eos_token)
            # `prompt` leaves a space at the prompt's end to the model, so the model must learn it.
            start = 0 if self._train_on == "all" else len(sample.prompt.rstrip(" "))
            is_empty = not text[start:].strip()
            text += self.tokenizer.eos_token
            return Rendered(text, [] if is_empty else [(start, len(text))], self._has_bos(text))
        if not sample.messages:
            return Rendered("", [], True)
        text = self._apply(sample.messages, sample.tools)
        losses = tuple(self._losses(text, sample))
        if self._train_on == "all":
            return Rendered(text, [(0, len(text))], True, losses)
        answers = sample.answers[-1:] if self._train_on == "last_answer" else sample.answers
        return Rendered(text, [self._span(text, sample, number) for number in answers], True, losses)

    def prompt(self, sample: Completion | Chat) -> list[int]:
        """The tokens that the model is to continue. A chat's last answer is left out."""
        if isinstance(sample, Completion):
            # Most tokenizers make a space part of the next word's token.
            text = sample.prompt.rstrip(" ") or sample.completion
            return list(self.tokenizer(text, add_special_tokens=not self._has_bos(text))["input_ids"])
        is_answered = len(sample.messages) > 1 and sample.messages[-1]["role"] == "assistant"
        text = self._apply(sample.messages[: -1 if is_answered else None], sample.tools, is_prompt=True)
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def tokenize(self, samples: Sequence[Rendered]) -> Iterator[Sample]:
        """Each text is tokenised whole, since tokens merge across a prompt's end. Such a token is trained."""
        encoded = {}
        for is_chat in {sample.is_chat for sample in samples}:
            texts = [sample.text for sample in samples if sample.is_chat == is_chat]
            found = self.tokenizer(
                texts, add_special_tokens=not is_chat, return_offsets_mapping=True, verbose=False
            )
            encoded[is_chat] = zip(found["input_ids"], found["offset_mapping"], strict=True)
        for sample in samples:
            ids, offsets = next(encoded[sample.is_chat])
            if ids[-2:] == [self.tokenizer.eos_token_id] * 2 and offsets[-1] == (0, 0):
                ids, offsets = ids[:-1], offsets[:-1]  # The tokenizer added an end token of its own.
            marks = [0] * len(ids)
            for start, end in sample.spans:
                marks = [mark | (b > start and a < end) for mark, (a, b) in zip(marks, offsets, strict=True)]
            yield ids, marks

    def _has_bos(self, text: str) -> bool:
        return bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)

    def _losses(self, text: str, chat: Chat) -> Iterator[str]:
        """Raises if what the template leaves out would change the meaning of an answer."""
        for number, message in enumerate(chat.messages, start=1):
            if message["role"] in ("system", "user") and _tail(message) not in text:
                raise BadSampleError(
                    f"the model's chat template leaves out its message {number}, of the {message['role']}. "
                    "Put that text into the user's message"
                )
            if any(name not in text for name in _called_tools(message)):
                raise BadSampleError(
                    "the model's chat template cannot write tool calls. Write them as the message's content"
                )
        answers = (chat.messages[number]["content"] for number in chat.answers)
        if any(answer.strip() not in text for answer in answers):
            yield "lose part of an answer, such as its reasoning, in the model's chat template"
        if chat.tools and text == self._apply(chat.messages, None):
            yield "lose their tools in the model's chat template"

    def _span(self, text: str, chat: Chat, number: int) -> tuple[int, int]:
        """Few templates mark their answers, so an answer begins where the prompt for it would end."""
        start = _common_length(text, self._apply(chat.messages[:number], chat.tools, is_prompt=True))
        ends = [at + len(closer) for closer in self.closers if (at := text.find(closer, start)) >= 0]
        end = (
            min(ends) if ends else _common_length(text, self._apply(chat.messages[: number + 1], chat.tools))
        )
        before, answer, *later = chat.messages[number - 1 : number + 2]
        is_apart = before["role"] != "user" or _tail(before) in text[:start]
        is_apart = is_apart and all(each["role"] != "user" or _tail(each) in text[end:] for each in later)
        if not (is_apart and _tail(answer) in text[start:end]):
            raise BadSampleError(
                f"its message {number + 1} cannot be found in what the model's chat template makes of it. "
                "Remove any special tokens from its text, or use dataset.train_on=all"
            )
        return start, end

    def _apply(self, messages: list[Message], tools: list[Any] | None, is_prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=is_prompt
            )
        except Exception as error:  # A template is a program, and can raise any kind of error.
            said = first_line(error).rstrip(".")
            raise BadSampleError(
                f"the model's chat template refuses it: {said}. Correct the messages"
            ) from None
        return text


def _tail(message: Message) -> str:
    """Some templates drop an answer's reasoning."""
    tail: str = message["content"].rpartition("</think>")[2].strip()[-_TAIL:]
    return tail


def _called_tools(message: Message) -> list[str]:
    calls = [call for call in message.get("tool_calls") or () if isinstance(call, dict)]
    functions = [call.get("function", call) for call in calls]
    return [str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each]


def _common_length(text: str, other: str) -> int:
    if text.startswith(other):  # The usual case, and much quicker to find.
        return len(other)
    return next((n for n, (one, two) in enumerate(zip(text, other, strict=False)) if one != two), len(text))
