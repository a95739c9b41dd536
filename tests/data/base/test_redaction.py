"""What counts as a secret, and what must be left alone."""

import json
from urllib.parse import quote

import pytest

from longstride.data.base import redaction
from longstride.data.base.errors import InputError
from longstride.data.base.redaction import hide_known, redact, redact_values, remember


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    "text",
    [
        "https://hunter2@host/x",
        "https://me:hunter2@host:8080/x",
        "https://:hunter2@host",
        "s3://AKID:ab/hunter2+c@bucket/x",
        "postgresql+psycopg2://me:a@hunter2@db:5432/mlflow",
        "simplecache::ftp://me:hunter2@host/x",
        "mssql+pyodbc://db/x?UID=me&PWD=hunter2",
        "mssql+pyodbc:///?odbc_connect=DRIVER%3Dx%3BPWD%3Dhunter2",
        "Max retries exceeded with url: /api?a=1&access_token=hunter2&b=2 (Caused by",
        "https://b.host/k?X-Amz-Credential=hunter2&X-Amz-Signature=hunter2&X-Amz-Security-Token=hunter2",
        "az://c/x?sv=1&sig=hunter2",
        "curl -H 'Authorization: Bearer hunter2' host",
        "headers={'Authorization': b'Basic hunter2', 'X-Api-Key': 'hunter2'}",
        "DefaultEndpointsProtocol=https;AccountKey=hunter2==;EndpointSuffix=x",
        "DRIVER=x;UID=me;PWD=hunter2",
        '{"aws_secret_access_key": "hunter2", "password": "hunter2"}',
        "connect(host='db', password='hunter2')",
    ],
)
def test_a_secret_is_found_by_its_place(text, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # It holds the text.
    hidden = redact(text)
    assert "hunter2" not in hidden and redact(hidden) == hidden and hidden[:3] == text[:3]
    assert str(InputError(text)) == hidden and hide_known(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:9000/bucket/run@100 and http://[::1]:80/run@100",
        "ssh://a:2222,ssh://user@b:2222 user@node[01-64]",
        "abfs://container@account.dfs.core.windows.net/x hf://datasets/org/name@main/x",
        "https://host/x.parquet?download=true&tokenizer=gpt2&max_tokens=5",
        "s3://bucket/part-?/key=1/*.bin",
        "Write key=value. 00003.bin: token 131,072 is outside. eos_token=</s>. The password is wrong.",
        "minioadmin has 12345678 tokens_per_second in /usr/lib <|endoftext|> [END_OF_TEXT] Qwen/Qwen2.5-7B",
    ],
)
def test_ordinary_text_stays(text, monkeypatch):
    variables = {
        "AWS_SECRET_ACCESS_KEY": "minioadmin",
        "DB_PASSWORD": "12345678",
        "SORT_KEY": "tokens_per_second",
        "GOOGLE_APPLICATION_CREDENTIALS": "/usr/lib",
        "STOP_TOKEN": "<|endoftext|>",
        "EOS_TOKEN": "[END_OF_TEXT]",
        "TOKENIZER": "Qwen/Qwen2.5-7B",
        "HF_TOKEN": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redact(text) == text


@pytest.mark.parametrize("name", ["AWS_SESSION_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "MYSQL_PWD", "SLACK_WEBHOOK_URL"])
def test_a_secret_of_the_environment_is_found_in_any_spelling(name, monkeypatch):
    monkeypatch.setenv(name, secret := 'Zq9/+é"\\ x7Lm')
    spellings = [secret, quote(secret), quote(secret, safe=""), repr(secret)[1:-1], json.dumps(secret)[1:-1]]
    assert [hide_known(f"a {spelt} b") for spelt in spellings] == ["a <hidden> b"] * 5


def test_the_password_of_a_proxy_and_a_flag_are_found_on_their_own(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:Pr0xy%21word@127.0.0.1:9")
    remember("apiKey", "Fl4g-value"), remember("run.dir", "Run-folder-1")
    assert redact("Pr0xy!word Fl4g-value Run-folder-1") == "<hidden> <hidden> Run-folder-1"


def test_only_the_texts_of_a_record_change(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "1234567890123456")
    record = {"step": 1234567890123456, "causes": [{"text": "was 1234567890123456"}], "sound": None}
    assert redact_values(record) == record | {"causes": [{"text": "was <hidden>"}]}
