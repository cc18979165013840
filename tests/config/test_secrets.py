"""Passwords and tokens reach the code that needs them, and nothing that is stored or shown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.common.redaction import hide_secrets, with_secrets, without_secrets
from tests.support import command, small, stored_results

TOKEN, PASSWORD = "hf_t0kenT0kenT0ken", "pa55-w0rd"


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("postgresql://me:s3cr@t@db/runs", "postgresql://me:***@db/runs"),
        ("postgresql://me:a/b#c@db:5432/runs", "postgresql://me:***@db:5432/runs"),
        ("redis://:secret@host", "redis://:***@host"),
        ("https://ghp_abc@host/x", "https://***@host/x"),
        ("https://host/?a=1&access_token=abc&b=2", "https://host/?a=1&access_token=***&b=2"),
        ("http://host:5000/people/a@b", "http://host:5000/people/a@b"),
        ("https://host/?sort_key=name&api_key=abc", "https://host/?sort_key=name&api_key=***"),
        ("http://[::1]:5000/people/a@b", "http://[::1]:5000/people/a@b"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
    ],
)
def test_in_a_uri(text, hidden):
    assert hide_secrets(text) == hidden


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1).map("Zq{}Zq".format))
def test_any_password_is_hidden_and_hiding_twice_changes_nothing(password):
    hidden = hide_secrets(f"mysql://me:{password}@db/runs")
    assert hidden == hide_secrets(hidden) == "mysql://me:***@db/runs"


def test_a_variables_value_is_stored_by_name_and_looked_up_again(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "whenever")
    config = {"model": {"auth": [f"Bearer {TOKEN}"], "when": "whenever"}}
    stored = without_secrets(config)
    assert stored == {"model": {"auth": ["Bearer ${oc.env:HF_TOKEN}"], "when": "whenever"}}
    assert with_secrets(stored) == config


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("MODEL_KEY", "resnet18", "model=resnet18"),
        ("CACHE_KEY", "efficientnet_b0", "efficientnet_b0"),
        ("EOS_TOKEN", "<|endoftext|>", "a<|endoftext|>"),
        ("SECRET_NAME", "training", "training"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, __file__),
        ("DB_PASSWORD", "postgres", "postgresql://db/runs"),
        ("DB_PASSWORD", "12345678", "loss 0.12345678"),
    ],
)
def test_ordinary_values_are_left_alone(monkeypatch, name, value, text):
    monkeypatch.setenv(name, value)
    assert hide_secrets(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WANDB_KEY", "0f3a9c1e5b7d2f4a6c8e0b1d3f5a7c9e"),
        ("SERVICE_KEY", "123e4567-e89b-12d3-a456-426614174000"),
        ("OPENAI_API_KEY", "plainwords"),
        ("AWS_SECRET_ACCESS_KEY", "/wJalr/K7MDENG+bPxRfi"),
        ("MLFLOW_TRACKING_PASSWORD", "resnet18"),
    ],
)
def test_a_secret_is_known_by_its_variables_name_or_by_its_look(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert hide_secrets(f"refused '{value}'.") == f"refused '${{oc.env:{name}}}'."


# A module of its own, since the sweep stores its text, and this file's holds the secrets.
TALKATIVE = """
import os

from tests.support.planted_models import Linear

def build(token, source, fails):
    assert (token, "REVERSED"[::-1] in source) == (os.environ["HF_TOKEN"], True)
    print(token, source)
    os.write(2, f"{token}\\n".encode())
    if fails:
        raise RuntimeError(f"{source} refused {token}")
    return Linear()
"""


@pytest.mark.slow
def test_a_whole_sweep_keeps_none(tmp_path):
    (tmp_path / "talkative.py").write_text(TALKATIVE.replace("REVERSED", PASSWORD[::-1]))
    model = ("model=lenet", "model._target_=talkative.build", "+model.fails=false,true")
    secrets = ("+model.token=${oc.env:HF_TOKEN}", f"+model.source=ftp://me:{PASSWORD}@host/weights")
    done = command(tmp_path, *small(*model, *secrets), env={"HF_TOKEN": TOKEN})
    results = stored_results(tmp_path)
    assert [result["status"] for result in results] == ["ok", "error"]
    assert "ftp://me:***@host/weights refused" in results[1]["reason"]
    kept = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert {"mlflow.db", "report.html", "trial.log", "planted_models.py"} <= {file.name for file in kept}
    for place, content in (kept | {"terminal": (done.stdout + done.stderr).encode()}).items():
        assert TOKEN.encode() not in content, place
        assert PASSWORD.encode() not in content, place
