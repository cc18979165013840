"""Tiny Hugging Face models with random weights, saved as folders, so that no test needs a download."""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from random import Random

import pandas as pd
import torch

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
POSITIONS = 128
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CORPUS = ["the cat sat on the mat", "a good film and a bad film", "what is one and one? it is two"] * 2


def tokenizer_of(kind):
    """Byte-level BPE with a few merges. `llama` adds BOS and has a chat template, and `gpt2` has neither."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    special = {
        "gpt2": {"eos_token": "</s>", "bos_token": "</s>"},
        "llama": {"eos_token": "</s>", "bos_token": "<s>"},
        "bert": {"pad_token": "<pad>", "cls_token": "<s>", "sep_token": "</s>"},
    }[kind]
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(_CORPUS, trainer)
    templates = {"llama": ("<s> $A", "<s> $A <s> $B"), "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1")}
    if kind in templates:
        inner.post_processor = processors.TemplateProcessing(*templates[kind], [("<s>", 1), ("</s>", 2)])
    names = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=POSITIONS, model_input_names=names, **special
    )
    tokenizer.chat_template = CHAT_TEMPLATE if kind == "llama" else None
    return tokenizer


def save_tiny(folder, kind="llama", **changes):
    """`kind` is llama, gpt2, bert or vit. `changes` go into the config."""
    import transformers

    if kind == "vit":
        processor = transformers.ViTImageProcessor(
            size={"height": 16, "width": 16}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4]
        )
        model, config = (
            "AutoModelForImageClassification",
            {"image_size": 16, "patch_size": 8, "num_labels": 7},
        )
        config |= _SIZES | _NO_DROPOUT
    else:
        processor = tokenizer_of(kind)
        model, config = {
            "llama": (
                "AutoModelForCausalLM",
                _SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": True},
            ),
            "gpt2": ("AutoModelForCausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
            "bert": ("AutoModelForMaskedLM", _SIZES | _NO_DROPOUT | {"pad_token_id": 0}),
        }[kind]
        config |= {"vocab_size": len(processor), "max_position_embeddings": POSITIONS}
        if kind != "bert":
            config |= {"bos_token_id": processor.bos_token_id, "eos_token_id": processor.eos_token_id}
        if kind == "gpt2":
            config |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    # Larger weights than usual, so that a wrong input shows in the outputs.
    config = transformers.AutoConfig.for_model(kind, **config | {"initializer_range": 0.2} | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        getattr(transformers, model).from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


_shared = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def tiny(kind="llama"):
    """A folder that all tests share, so none may change it."""
    return save_tiny(Path(_shared().name, kind), kind)


def hf(kind="llama"):
    """The overrides that choose it."""
    return "model=hf", f"model.repo={tiny(kind)}"


_WORDS = ["the", "cat", "sat", "on", "mat", "a", "film", "what", "is", "one", "and", "two"]


def words(random, most=8):
    return " ".join(random.choices(_WORDS, k=random.randint(1, most)))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def chats(count, seed=0):
    """Questions of mixed lengths, whose answers all begin alike."""
    random = Random(seed)
    return [chat(f"{number} {words(random)}", f"it is {words(random, 3)}") for number in range(count)]


def tuning(folder, kind="llama", rows=None):
    """The overrides that tune a tiny model on train.jsonl and valid.jsonl, which this writes."""
    rows = rows or chats(30)
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "train.jsonl", rows[:-6])
    write_jsonl(folder / "valid.jsonl", rows[-6:])
    data = (
        "dataset=jsonl",
        f"dataset.path={folder}",
        f"data_dir={folder / 'cache'}",
        "dataset.generations=0",
    )
    return (*hf(kind), *data, "lr=0.01", "batch=4", "precision=fp32")


def reviews(path, count=60):
    """A table whose label, and whose number of stars, can be read off its text."""
    random = Random(0)
    labels = [random.choice(["good", "bad"]) for _ in range(count)]
    rows = {
        "review": [f"{label} {label} {words(random)} {number}" for number, label in enumerate(labels)],
        "title": [words(random, 3) for _ in labels],
        "label": labels,
        "stars": [100.5 + 40 * (label == "good") + random.random() for label in labels],
    }
    pd.DataFrame(rows).to_csv(path, index=False)
    return "dataset=table", f"dataset.path={path}", f"data_dir={path.parent / 'cache'}", "precision=fp32"
