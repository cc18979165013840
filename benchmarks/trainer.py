"""Writes a model with fresh weights and its samples, then times transformers' Trainer on them.

`python -m benchmarks.trainer SHAPE DEVICE STEPS LARGE_BATCH FOLDER` writes model/, data/ and trainer.json.
"""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import transformers

_SHAPES = {
    "SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3),
    "Qwen2.5-0.5B": ("qwen2", 151936, 896, 4864, 24, 14, 2),
}
_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
_SAMPLES, _VALIDATED, _LONGEST = 2000, 8, 512
_UNTIMED_STEPS = 4

Sample = dict[str, list[int]]


def write_model(shape: str, dtype: torch.dtype, folder: Path) -> None:
    """The tokenizer has a token for each byte and no merges, so a sample is as long as its text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *alphabet])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = dict(zip(_KEYS, _SHAPES[shape], strict=True))
    config = transformers.AutoConfig.for_model(
        **sizes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)


def write_samples(folder: Path, tokenizer: Any) -> list[Sample]:
    """Lengths are log-normal, as in chat data. The first third of each sample is its prompt."""
    random, lines, samples = np.random.default_rng(0), [], []
    for length in random.lognormal(5.0, 0.7, _SAMPLES + _VALIDATED).clip(16, _LONGEST).astype(int):
        text, start = "".join(random.choice(list("abcdefgh"), length - 1)), length // 3
        lines.append(json.dumps({"prompt": text[:start], "completion": text[start:]}) + "\n")
        ids = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
        assert len(ids) == length
        samples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(lines[:_SAMPLES]))
    (folder / "valid.jsonl").write_text("".join(lines[_SAMPLES:]))
    return samples[:_SAMPLES]


def packed(samples: list[Sample]) -> list[Sample]:
    """Rows of one width, filled longest sample first, as TRL's packing does."""
    rows: list[Sample] = []
    for sample in sorted(samples, key=lambda each: -len(each["input_ids"])):
        length = len(sample["input_ids"])
        row = next((row for row in rows if len(row["input_ids"]) + length <= _LONGEST), None)
        if row is None:
            rows.append(row := {"input_ids": [], "labels": [], "position_ids": []})
        for key, values in (sample | {"position_ids": list(range(length))}).items():
            row[key] += values
    return rows


def pad_rows(rows: list[Sample]) -> dict[str, Any]:
    fillers = {
        "input_ids": [0] * _LONGEST,
        "labels": [-100] * _LONGEST,
        "position_ids": list(range(_LONGEST)),
    }
    return {
        key: torch.tensor([(row[key] + fill)[:_LONGEST] for row in rows]) for key, fill in fillers.items()
    }


class Clock(transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self.device, self.times = device, [time.perf_counter()]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (_UNTIMED_STEPS, state.max_steps):
            getattr(torch, self.device).synchronize()
            self.times.append(time.perf_counter())


def time_trainer(
    folder: Path,
    device: str,
    steps: int,
    samples: list[Sample],
    collate: Any,
    compiles: bool = False,
    **options: Any,
) -> dict[str, float | None]:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    layers = model.model.layers
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    if compiles:
        for layer in layers:
            layer.compile(dynamic=False)
        model.base_model.model.loss_function = torch.compile(
            model.base_model.model.loss_function, dynamic=False
        )
    tokens = []

    def counting(batch: list[Sample]) -> Any:
        tokens.append(sum(len(sample["input_ids"]) for sample in batch))
        return collate(batch)

    arguments = transformers.TrainingArguments(
        folder / "out",
        max_steps=steps,
        bf16=device != "cpu",
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    clock = Clock(device)
    transformers.Trainer(model, arguments, counting, samples, callbacks=[clock]).train()
    timed, (started, warm, ended) = tokens[_UNTIMED_STEPS:steps], clock.times
    return {
        "tokens_per_second": sum(timed) / (ended - warm),
        "peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None,
        "tokens_per_step": sum(timed) / len(timed),
        "warmup_seconds": warm - started,
    }


def main(shape: str, device: str, steps: int, large_batch: int, folder: Path) -> None:
    # The published weights are bf16, which Trainer keeps. Most CPUs only emulate it.
    write_model(shape, torch.float32 if device == "cpu" else torch.bfloat16, folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", pad_token="<|endoftext|>")
    samples = write_samples(folder / "data", tokenizer)
    rows, common = packed(samples), (folder, device, steps)
    found = {
        "Trainer's defaults": time_trainer(*common, samples, transformers.DataCollatorForSeq2Seq(tokenizer)),
        "Trainer, packed": time_trainer(*common, rows, pad_rows),
    }
    if device == "cuda":
        best = time_trainer(*common, rows, pad_rows, compiles=True, per_device_train_batch_size=large_batch)
        found[f"Trainer, packed, compiled, {large_batch} rows"] = best
    (folder / "trainer.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
