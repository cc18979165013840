"""From a sample to the text that a language model sees, and to the tokens that it is trained on."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runner.common.text import first_line
from runner.data.sources.texts.formats import BadSampleError, Chat, Completion, Message
from runner.data.sources.texts.tokens import Sample
from runner.errors import RequestError

# For a base model, which has no chat template. It needs no token that the model does not know.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ ' ' + message.content if message.content }}"
    "{{ ' ' + message.tool_calls | tojson if message.tool_calls }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_PROBE = "Zebra"
# A template may drop the beginning of a message, such as its reasoning, so only its end is looked for.
_TAIL = 20


class Rendered(NamedTuple):
    text: str
    # Where the characters that are trained on begin and end. An empty sample has none.
    spans: list[tuple[int, int]]
    # A chat template writes the special tokens itself, so the tokenizer must not add them again.
    is_chat: bool


class Renderer:
    def __init__(self, tokenizer: Any, train_on: str = "answers") -> None:
        if tokenizer.eos_token is None:
            raise RequestError(
                "The model has no end token, so it cannot learn to continue text. Choose a causal language "
                "model, or classify with dataset=table dataset.text=COLUMN."
            )
        self.tokenizer, self._train_on = tokenizer, train_on
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        tokenizer.chat_template = tokenizer.chat_template or "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        self._end_of_turn: str | None = None

    @property
    def has_plain_template(self) -> bool:
        return str(self.tokenizer.chat_template).endswith(PLAIN_TEMPLATE)

    @property
    def end_of_turn(self) -> str:
        """The special token with which the template closes an answer. Empty if it has none."""
        if self._end_of_turn is None:
            probe = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PROBE}]
            closing = self._apply(probe, None).rpartition(_PROBE)[2]
            special = [
                token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special
            ]
            found = re.search("|".join(map(re.escape, [*special, self.tokenizer.eos_token])), closing)
            self._end_of_turn = found[0] if found else ""
        return self._end_of_turn

    @property
    def stops(self) -> list[int]:
        """The tokens that end an answer."""
        closing = [self.tokenizer.convert_tokens_to_ids(self.end_of_turn)] if self.end_of_turn else []
        return [self.tokenizer.eos_token_id, *closing]

    def render(self, sample: Completion | Chat) -> Rendered:
        if isinstance(sample, Completion):
            text = (sample.prompt + sample.completion).removesuffix(self.tokenizer.eos_token)
            start = 0 if self._train_on == "all" else len(sample.prompt)
            is_empty = not text[start:].strip()
            text += self.tokenizer.eos_token
            return Rendered(text, [] if is_empty else [(start, len(text))], self._has_bos(text))
        if not sample.messages:
            return Rendered("", [], True)
        text = self._apply(sample.messages, sample.tools)
        if self._train_on == "all":
            return Rendered(text, [(0, len(text))], True)
        answers = sample.answers[-1:] if self._train_on == "last_answer" else sample.answers
        return Rendered(text, [self._span(text, sample, number) for number in answers], True)

    def prompt(self, sample: Completion | Chat) -> list[int]:
        """The tokens that the model is to continue. A chat's last answer is left out."""
        if isinstance(sample, Completion):
            # In training, a space at the prompt's end was part of the completion's first token.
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

    def _span(self, text: str, chat: Chat, number: int) -> tuple[int, int]:
        """Few templates mark their answers, so an answer begins where the prompt for it would end."""
        start = _common_length(text, self._apply(chat.messages[:number], chat.tools, is_prompt=True))
        if self.end_of_turn and (found := text.find(self.end_of_turn, start)) >= 0:
            end = found + len(self.end_of_turn)
        else:
            end = _common_length(text, self._apply(chat.messages[: number + 1], chat.tools))
        before, answer = (chat.messages[n]["content"].strip()[-_TAIL:] for n in (number - 1, number))
        is_question_apart = chat.messages[number - 1]["role"] != "user" or before in text[:start]
        if not (is_question_apart and answer in text[start:end]):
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


def _common_length(text: str, other: str) -> int:
    if text.startswith(other):  # The usual case, and much quicker to find.
        return len(other)
    return next((n for n, (one, two) in enumerate(zip(text, other, strict=False)) if one != two), len(text))
