"""What a fine-tuned trial hands back, read by peft and transformers themselves."""

import io
import json
import re
import shutil

import pandas as pd
import peft
import pytest
import torch
import transformers

import runner
from runner.records.outputs import TrialFolder
from runner.trial.trial import Trial
from tests.fine_tuning.test_classifiers import image_folder
from tests.fine_tuning.test_language_model import with_template
from tests.inference.conftest import finished
from tests.support import command, small, spec_of, stored_results, sweep_folder
from tests.support.hf_models import chat, chats, hf, reviews, save_tiny, tiny, tuning, write_jsonl
from tests.trial.test_resume import assert_same

ROWS = [chat(f"{number} {pet}?", f"a {pet}") for number in range(15) for pet in ("cat", "film")]
IDS = torch.tensor([[1, 50, 60, 70, 80]])
LONG_ENOUGH = ("epochs=40", "batch=32", "lr=0.03", "eval_every=100")


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def tuned(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    trained = finished(root, *tuning(root / "data", request.param, ROWS), "adapter=lora", *LONG_ENOUGH)
    trained.base = tiny(request.param)
    return trained


@pytest.fixture(scope="module")
def sorter(tmp_path_factory):
    root = tmp_path_factory.mktemp("sorter")
    table = (*reviews(root / "reviews.csv"), "dataset.text=[review,title]", "dataset.target=label")
    trained = finished(root, *hf("bert"), *table, "adapter=lora", "epochs=4", "lr=0.02", "precision=bf16")
    trained.table = root / "reviews.csv"
    return trained


def test_the_adapter_loads_in_peft_and_gives_the_same_logits(tuned):
    base = transformers.AutoModelForCausalLM.from_pretrained(tuned.base)
    before = base(IDS).logits
    logits = peft.PeftModel.from_pretrained(base, tuned.folder.adapter_dir)(IDS).logits
    torch.testing.assert_close(
        runner.load(tuned.folder.path).module(IDS).logits, logits, rtol=1e-4, atol=1e-5
    )
    assert (logits - before).abs().max() > 0.1
    found = peft.AutoPeftModelForCausalLM.from_pretrained(tuned.folder.adapter_dir)
    torch.testing.assert_close(found(IDS).logits, logits)


def test_checkpoints_hold_only_what_is_trained(tuned):
    state = torch.load(tuned.folder.state_dir / "resume.pt")["backend"]["model"]
    for weights in (tuned.weights, torch.load(tuned.folder.best_file), state):
        assert all(".lora_" in name for name in weights)
        assert sum(x.numel() for x in weights.values()) == tuned.result.applied.trained_parameters


def test_export_writes_the_merged_model_as_a_folder(tuned, cli, tmp_path):
    done = cli("export", tuned.folder.path, "--output", "merged")
    assert done.status == 0, done.err
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = runner.load(tuned.folder.path).module(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=1e-3, atol=1e-4)
    assert merged.lm_head.weight is merged.get_input_embeddings().weight
    assert not [name for name in merged.state_dict() if "lora" in name]
    answer = transformers.pipeline("text-generation", str(tmp_path / "merged"), device="cpu")
    turns = answer(chat("3 cat?")["messages"], max_new_tokens=20, do_sample=False)[0]["generated_text"]
    assert turns[-1]["content"].strip() == "a cat"
    assert "is not an empty folder" in cli("export", tuned.folder.path, "--output", "merged").err


def test_predict_answers_a_prompt_or_each_line_of_a_file(tuned, cli, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tuned.base)
    model = peft.PeftModel.from_pretrained(base, tuned.folder.adapter_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.base)
    template = "<s><|user|>{}</s><|assistant|>" if tokenizer.chat_template else "User: {}\n\nAssistant:"

    def answer(question):
        ids = tokenizer(template.format(question), add_special_tokens=False, return_tensors="pt")["input_ids"]
        added = model.generate(input_ids=ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(added).removesuffix("</s>").strip()

    expected = list(map(answer, ["3 cat?", "4 film?", "5 cat?", "6 film?"]))
    assert set(expected) <= {"a cat", "a film"}
    assert cli("predict", tuned.folder.path, "4 film?").out == f"{expected[1]}\n"
    rows = [chat("3 cat?", "left out"), chat("4 film?"), {"instruction": "5 cat?"}, {"prompt": "6 film?"}]
    done = cli("predict", tuned.folder.path, write_jsonl(tmp_path / "new.jsonl", rows))
    assert list(pd.read_csv(io.StringIO(done.out)).prediction) == expected
    assert "Shorten it" in cli("predict", tuned.folder.path, "x" * 200).err


def test_a_temperature_draws_by_its_seed(tuned):
    model = runner.load(tuned.folder.path)
    first, again, other = (
        model.predict("cat", temperature=50, seed=seed, length=8).prediction[0] for seed in (1, 1, 2)
    )
    assert first == again != other


def test_evaluate_repeats_the_scores_also_on_a_copy_of_the_data(tuned, evaluate, tmp_path):
    assert evaluate(tuned) == tuned.result.scores
    other = evaluate(tuned, f"dataset.path={write_jsonl(tmp_path / 'copy.jsonl', ROWS[-6:])}")
    assert other["all"] == pytest.approx(tuned.result.scores["val"], rel=1e-4)


def test_a_base_that_has_moved_or_changed_is_never_used_in_silence(cli, tmp_path):
    base = save_tiny(tmp_path / "base")
    trained = finished(tmp_path, *tuning(tmp_path / "data"), f"model.repo={base}", "adapter=lora")
    expected = cli("predict", trained.folder.path, "cat").out
    base.rename(tmp_path / "moved")
    assert "There is no folder" in cli("predict", trained.folder.path, "cat").err
    assert cli("predict", trained.folder.path, "cat", "model.repo=moved").out == expected
    save_tiny(base, initializer_range=0.19)
    assert "the pretrained weights have changed" in cli("predict", trained.folder.path, "cat").err


@pytest.mark.parametrize("settings", [(), ("adapter=lora", "model.pretrained=false")], ids=str)
def test_a_trial_with_no_base_to_fetch_stands_alone(evaluate, tmp_path, settings):
    base = save_tiny(tmp_path / "base")
    trained = finished(tmp_path, *tuning(tmp_path / "data"), f"model.repo={base}", *settings)
    shutil.rmtree(base)
    assert evaluate(trained) == trained.result.scores


def test_a_mixture_of_experts_is_loaded_and_merged_again(cli, evaluate, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 1}
    repo = with_template(tmp_path / "model", "qwen2_moe", **sizes, shared_expert_intermediate_size=8)
    trained = finished(tmp_path, *tuning(tmp_path / "data"), f"model.repo={repo}", "adapter=lora")
    assert evaluate(trained) == trained.result.scores
    done = cli("export", trained.folder.path)
    assert done.status == 0, done.err


def test_with_patience_the_adapter_is_the_best_one(tmp_path):
    settings = ("adapter=lora", "monitor=max:loss", "patience=2", "epochs=5")  # The first counts as the best.
    trained = finished(tmp_path, *tuning(tmp_path / "data"), *settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    logits = peft.PeftModel.from_pretrained(base, trained.folder.adapter_dir)(IDS).logits
    best, last = (
        runner.load(trained.folder.path, weights=each).module(IDS).logits for each in ("best", "last")
    )
    torch.testing.assert_close(best, logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(last, logits, atol=1e-2)


def test_resume_is_bit_for_bit(attempt, tmp_path):
    settings = (*tuning(tmp_path / "data"), "adapter=lora", "adapter.dropout=0.2", "ema=0.5", "epochs=2")
    assert attempt("broken", *settings, stop=3).result.status == "interrupted"
    resumed = attempt("broken", *settings)
    assert resumed.result.resumed_at_steps == [3]
    assert_same(resumed, attempt("whole", *settings))


def test_a_classifier_predicts_as_its_adapter_and_its_export_do(sorter, cli, tmp_path):
    frame = pd.read_csv(sorter.table)
    found = pd.read_csv(io.StringIO(cli("predict", sorter.folder.path, sorter.table).out))
    inputs = transformers.AutoTokenizer.from_pretrained(tiny("bert"))(
        list(frame.review), list(frame.title), padding=True, return_tensors="pt"
    )
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("bert"))
    assert cli("export", sorter.folder.path, "--format", "hf", "-o", "merged").status == 0
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    automatic = peft.AutoPeftModelForSequenceClassification.from_pretrained(sorter.folder.adapter_dir)
    for model in (peft.PeftModel.from_pretrained(base, sorter.folder.adapter_dir), automatic, merged):
        chances, classes = model(**inputs).logits.softmax(-1).max(-1)
        assert list(found.probability) == pytest.approx(chances.tolist(), abs=1e-5)
        assert list(found.prediction) == [merged.config.id2label[n] for n in classes.tolist()]
    model = runner.load(sorter.folder.path)
    for given in (frame[:1], (frame.review[0], frame.title[0]), frame[:1].to_dict("records")):
        assert model.predict(given).probability[0] == pytest.approx(found.probability[0], abs=1e-5)
    with pytest.raises(runner.RequestError, match="takes a pair of texts"):
        model.predict("only one")


def test_a_classifier_is_evaluated_on_its_own_table_and_on_another(sorter, evaluate, tmp_path):
    assert evaluate(sorter) == sorter.result.scores
    frame = pd.read_csv(sorter.table)[:20]
    frame[frame.columns[::-1]].to_csv(tmp_path / "other.csv", index=False)
    accuracy = (runner.load(sorter.folder.path).predict(frame).prediction == frame.label).mean()
    assert evaluate(sorter, "dataset.path=other.csv", "precision=fp32")["all"]["accuracy"] == accuracy


def test_an_image_model_is_exported_with_its_processor(cli, tmp_path):
    settings = (*hf("vit"), *image_folder(tmp_path / "images"), "adapter=lora", "lr=0.02")
    larger = finished(tmp_path / "larger", *settings, "dataset.size=24")
    assert "differed in size" in cli("export", larger.folder.path).err
    trained = finished(tmp_path, *settings)
    done = cli("export", trained.folder.path, "-o", "merged")
    assert (done.status, "differed" in done.err) == (0, False)
    image = tmp_path / "images/1/1.png"
    best = transformers.pipeline("image-classification", str(tmp_path / "merged"), device="cpu")(str(image))[
        0
    ]
    ours = runner.load(trained.folder.path).predict(image)
    assert (best["label"], best["score"]) == (
        ours.prediction[0],
        pytest.approx(ours.probability[0], abs=1e-5),
    )


def test_a_built_in_model_is_evaluated_and_exported_with_its_adapter_merged(cli, evaluate, tmp_path):
    base = finished(tmp_path / "base")
    trained = finished(tmp_path, f"model.pretrained={base.folder.checkpoint_file}", "adapter=lora", "lr=0.01")
    assert evaluate(trained) == trained.result.scores
    assert cli("export", trained.folder.path, "-o", "model.safetensors").status == 0
    merged = finished(tmp_path / "again", "model.pretrained=./model.safetensors", "lr=1e-12")
    assert merged.metrics.val_loss == pytest.approx(trained.metrics.val_loss, rel=1e-4)


def test_inference_is_timed_on_a_trials_single_samples(tuned, tmp_path):
    spec = spec_of("mode=inference", f"trial={tuned.folder.path}", "steps=5", "batch=2", "device=cpu")
    timed = Trial(spec, TrialFolder(tmp_path)).run()
    assert timed.status == "ok", timed.reason
    assert 10 < timed.metrics.tokens_per_second / timed.metrics.samples_per_second < 40


@pytest.mark.slow
def test_a_sweep_shows_a_sample_and_its_report_keeps_text_as_text(tmp_path):
    rows = [chat(f"<b>{number}</b> [red]\x1b[2J", "a <i>cat") for number in range(12)]
    settings = small(*tuning(tmp_path / "data", rows=rows), "adapter=lora", "dataset.generations=1")
    done = command(tmp_path, *settings, "verify=true", "profile=true", "-m", "adapter.rank=2,4")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "<b>0</b> [red]\\x1b[2J</s><|assistant|>⟦a <i>cat</s>⟧" in done.stdout + done.stderr
    narrow, wide = (result["applied"]["trained_parameters"] for result in stored_results(tmp_path))
    assert wide == 2 * narrow
    assert not [said for result in stored_results(tmp_path) for said in result["warnings"] if "fail" in said]
    report = (sweep_folder(tmp_path) / "report.html").read_text()
    assert "<mark>a &lt;i&gt;cat&lt;/s&gt;</mark>" in report
    assert "Answers before and after training" in report

    with (tmp_path / "data/train.jsonl").open("a") as file:
        file.write(json.dumps({"question": "?"}))
    refused = command(tmp_path, *settings)
    assert refused.returncode == 2
    assert "train.jsonl, line 7" in refused.stderr.replace("\n", " ")
    assert len(list(tmp_path.glob("outputs/*/0"))) == 1


@pytest.mark.long
def test_tune_finds_a_setting_under_a_memory_limit(tmp_path):
    settings = (*tuning(tmp_path / "data", rows=chats(300)), "adapter=lora", "device=cpu", "memory_limit=2GB")
    done = command(tmp_path, "tune", *(each for each in settings if each != "batch=4"), "time_budget=120")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "activations=keep" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_logged_model_answers_as_the_trial_does(tmp_path, kind):
    import mlflow

    if kind == "llama":
        settings, given = tuning(tmp_path / "data"), pd.DataFrame({"prompt": ["a cat"]})
    else:
        settings = (*hf("bert"), *reviews(tmp_path / "t.csv"), "dataset.text=review", "dataset.target=label")
        given = pd.DataFrame({"review": ["good good", "bad"]})
    done = command(tmp_path, *small(*settings, "adapter=lora", "tracking.log_model=true"))
    assert done.returncode == 0, done.stdout + done.stderr
    (logged,) = tmp_path.rglob("MLmodel")
    assert {"peft", "transformers"} <= set(
        re.findall(r"^\w+", logged.with_name("requirements.txt").read_text(), re.M)
    )
    expected = runner.load(sweep_folder(tmp_path)).predict(given).prediction
    assert list(mlflow.pyfunc.load_model(str(logged.parent)).predict(given).prediction) == list(expected)
