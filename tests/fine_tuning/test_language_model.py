"""Training a causal language model, beside transformers' own loss and peft's own layers."""

import json

import peft
import pytest
import torch
import transformers

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.tasks.chunked_loss import ChunkLoss, NextTokens, summed_loss
from tests.support import small, spec_of
from tests.support.hf_models import chat, chats, save_tiny, tiny, tuning

LORA = ("adapter=lora", "adapter.rank=4")


def backend_of(*overrides):
    spec = spec_of(*small(*overrides))
    return TorchBackend(spec, devices.select(spec))


def labelled(rows, tokenizer):
    """Each chat alone, with labels on its answer, worked out from the test's template."""
    for row in rows:
        question, answer = (message["content"] for message in row["messages"])
        prompt = f"<s><|user|>{question}</s><|assistant|>"
        ids, start = (
            tokenizer(text, add_special_tokens=False)["input_ids"]
            for text in (f"{prompt}{answer}</s>", prompt)
        )
        yield torch.tensor([ids]), torch.tensor([[-100] * len(start) + ids[len(start) :]])


def mean_loss(model, rows, tokenizer):
    """transformers' loss of each sample on its own, averaged over all their targets."""
    samples = list(labelled(rows, tokenizer))
    targets = sum(int((labels >= 0).sum()) for _, labels in samples)
    return sum(model(ids, labels=labels, num_items_in_batch=targets).loss for ids, labels in samples)


def with_template(folder, kind, **changes):
    save_tiny(folder, "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | changes, vocab_size=len(tokenizer), initializer_range=0.2, max_position_embeddings=128
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


ARCHITECTURES = {
    "llama": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "gemma2": {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 1.5, "sliding_window": 4},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # Its head has a bias.
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(("llama", each) for each in [LORA, (), (*LORA, "dataset.pack=false"), (*LORA, "activations=disk")]),
        ("llama", (*LORA, "activations=recompute")),
        ("gpt2", LORA),
        ("gemma2", ()),
        ("granite", LORA),
        ("phi", ()),
    ],
    ids=str,
)
def test_a_steps_loss_and_gradients_are_those_of_transformers_and_peft(tmp_path, device, kind, settings):
    rows, repo = chats(18), with_template(tmp_path / "model", kind, **ARCHITECTURES[kind])
    whole_step = ("batch=2", "accumulation=6", f"device={device}", f"offload.dir={tmp_path}")
    backend = backend_of(*tuning(tmp_path, rows=rows), f"model.repo={repo}", *whole_step, *settings)
    reference = transformers.AutoModelForCausalLM.from_pretrained(repo)
    if "adapter=lora" in settings:
        config = peft.LoraConfig(
            r=4, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=kind == "gpt2"
        )
        reference = peft.get_peft_model(reference, config).base_model.model
        for name, weight in backend.model.named_parameters():
            if "lora_B" in name:  # With zeros here, A would get no gradient.
                weight.data.copy_(torch.randn(weight.shape) / 10)
        reference.load_state_dict(backend.model.state_dict())
    expected = mean_loss(reference, rows[:12], transformers.AutoTokenizer.from_pretrained(repo))
    expected.backward()

    micro_batches = list(backend.data.train.batches(0))
    with backend.activations.passes(backend.optimizer):
        backend.step.accumulate(micro_batches)

    assert len(micro_batches) > 1
    rows_seen = sum(len(batch[0]) for batch in micro_batches)
    assert (rows_seen < 12) == ("dataset.pack=false" not in settings)
    assert backend.step.loss_sum.item() / rows_seen == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = (
        {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.requires_grad}
        for model in (backend.model, reference)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_training_follows_a_plain_peft_loop(train, tmp_path, device):
    rows = chats(14)
    settings = (*tuning(tmp_path, rows=rows), *LORA, "batch=8", "epochs=6", f"device={device}", "log_every=1")
    trained = train(*settings, "scheduler=linear")
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny()), config)
    model.base_model.model.load_state_dict(backend_of(*settings).model.state_dict())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tiny()), []
    for _ in range(6):
        losses.append(mean_loss(model, rows[:8], tokenizer))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    assert trained.series("train", "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-3)
    assert trained.metrics.val_loss == pytest.approx(mean_loss(model, rows[8:], tokenizer).item(), rel=1e-3)
    assert trained.result.learned
    assert trained.result.applied.speedups["cuda_graph"] == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        (*LORA, "compile=true"),
        (*LORA, "compile=true", "activations=recompute"),
        (*LORA, "activations=host"),
        (),
    ],
    ids=str,
)
def test_graphs_and_the_compiler_change_no_loss(train, tmp_path, settings):
    common = (*tuning(tmp_path, rows=chats(60)), "device=cuda", "epochs=2", "log_every=1")
    fast = train(*common, *settings)
    plain = train(*common, *(each for each in settings if "adapter" in each), "engine=plain")
    assert fast.series("train", "loss") == pytest.approx(plain.series("train", "loss"), rel=1e-3)
    speedups = fast.result.applied.speedups
    assert (speedups["cuda_graph"], speedups["compile"]) == (True, "compile=true" in settings)


@pytest.mark.parametrize("pack", ["true", "false"])
def test_speed_counts_real_samples_and_tokens(train, tmp_path, pack):
    rows = chats(30)
    trained = train(*tuning(tmp_path, rows=rows), f"dataset.pack={pack}", "batch=32", "epochs=6")
    tokens = sum(
        ids.numel() for ids, _ in labelled(rows[:24], transformers.AutoTokenizer.from_pretrained(tiny()))
    )
    metrics = trained.metrics
    assert (metrics.train_samples, metrics.val_samples, metrics.samples_seen) == (24, 6, 6 * 24)
    assert metrics.tokens_per_second * metrics.timed_seconds == pytest.approx(tokens * metrics.timed_steps)
    assert metrics.samples_per_second * metrics.timed_seconds == pytest.approx(24 * metrics.timed_steps)


@pytest.mark.parametrize("seed", range(8))
def test_the_chunked_loss_equals_torchs_and_never_holds_all_logits(seed):
    torch.manual_seed(seed)
    rows, length, vocabulary = (int(n) for n in torch.randint(3, 20, (3,)))
    tensors = [
        torch.randn(shape, requires_grad=True) for shape in [(rows, length, 5), (vocabulary, 5), vocabulary]
    ]
    outputs = NextTokens(*tensors, cap=2.0 if seed % 2 else None)
    targets = torch.randint(vocabulary, (rows, length)).where(torch.rand(rows, length) < seed / 7, -100)
    chunk_loss, held = ChunkLoss(), []
    chunk_loss.register_forward_hook(lambda _, arguments, found: held.append(len(found[1])))

    logits = torch.nn.functional.linear(*tensors)
    logits = 2 * torch.tanh(logits / 2) if seed % 2 else logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    found = summed_loss(outputs, targets, chunk_loss)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(3 * found, tensors),
        torch.autograd.grad(3 * expected, tensors),
        rtol=1e-4,
        atol=1e-4,
    )
    assert max(held) <= -(-rows * length // 4)
    assert torch.equal(outputs.likeliest(), logits.argmax(-1))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("bloom", {}), ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1})],
)
def test_a_model_that_lets_packed_samples_see_each_other_is_refused(train, tmp_path, kind, changes):
    repo = with_template(tmp_path / "model", kind, **changes)
    settings = (
        *tuning(tmp_path),
        f"model.repo={repo}",
        "model.pretrained=false",
        "+model.config.initializer_range=0.02",
    )
    assert train(*settings).result.reason.endswith("see each other. Add dataset.pack=false.")
    assert train(*settings, "dataset.pack=false").result.status == "ok"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_halves_the_base_and_not_what_is_trained(train, tmp_path, device, precision):
    settings = (*tuning(tmp_path), *LORA, f"device={device}", "epochs=3")
    weights = list(backend_of(*settings, f"precision={precision}").model.parameters())
    assert {(weight.requires_grad, weight.element_size()) for weight in weights} == {(True, 4), (False, 2)}
    half, full = train(*settings, f"precision={precision}"), train(*settings)
    assert half.metrics.val_loss == pytest.approx(full.metrics.val_loss, rel=0.1)
    assert half.result.learned


def test_an_adapter_trains_in_bf16_on_a_gpu_unless_told_otherwise(train, tmp_path, device):
    settings = [each for each in tuning(tmp_path) if each != "precision=fp32"]
    trained = train(*settings, *LORA, f"device={device}")
    assert trained.result.config["precision"] == ("fp32" if device == "cpu" else "bf16")


@pytest.mark.parametrize("settings", [LORA, ()], ids=str)
def test_the_answers_before_and_after_training_are_stored(train, tmp_path, device, settings):
    rows = [chat(f"{number} what is it?", "a good film") for number in range(30)]
    settings = (*settings, "dataset.generations=2", "epochs=25", "lr=0.02", f"device={device}", "batch=16")
    trained = train(*tuning(tmp_path, rows=rows), *settings, "eval_every=100")
    stored = json.loads(trained.folder.diagnostics_file.read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    assert len(stored["generations"]) == 2
    for each in stored["generations"]:
        ids = tokenizer(each["prompt"], add_special_tokens=False, return_tensors="pt")["input_ids"]
        before = model.generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :]
        assert each["prompt"].endswith("what is it?</s><|assistant|>")
        assert each["before"] == tokenizer.decode(before).removesuffix("</s>")
        assert (each["expected"], each["after"]) == ("a good film</s>", "a good film")
    assert [piece["text"] for piece in stored["sample"] if piece["is_trained"]] == ["a good film</s>"]


def test_a_model_that_does_not_move_has_learned_nothing(train, tmp_path):
    trained = train(*tuning(tmp_path), *LORA, "lr=1e-12", "metrics=[f1,top5_accuracy]")
    assert trained.result.learned is False
    scores = trained.result.scores["val"]
    assert scores["accuracy"] <= scores["top5_accuracy"] < 0.5
