"""What counts as a secret, and what becomes of one. Every made-up secret here has FAKE in it."""

import copy
import json

import pytest

from dpar import InputError
from dpar.train.config import dump_config, load_config, secrets, unsafe_changes
from dpar.train.config.arguments import call
from tests.support.configs import make_config

NAMES = (
    "token hf_token use_auth_token accessToken password db_password passphrase client_secret "
    "api_key apikey X-Api-Key aws_access_key_id aws_secret_access_key Authorization credentials "
    "db_pass PRIVATE-TOKEN"
)
SECRETS = [
    *({name: "FAKE1"} for name in NAMES.split()),
    {"wandb_key": "0123456789FAKE1abcdef"},
    {"github_token": "ghp_0123456789FAKE1abcdef"},
    {"service_token": "FAKE1567-e89b-12d3-a456-426614174000"},
    {"slack_token": "xoxb-1234567890-1234567890-FAKE1"},
    {"maps_key": "AIzaSyA-b3dE_FAKE1j9k-Op5qRs8tU"},
    {"headers": ["PRIVATE-TOKEN: glpat-FAKE1"]},
    {"url": "postgresql://me@corp.invalid:FAKE1@localhost/x"},
    {"url": "postgresql://me:12/FAKE1@localhost/x"},
    {"url": "mysql://me:FAKE1 FAKE1@localhost/x"},
    {"url": "https://glpat-FAKE1@localhost/x.git"},
    {"auth": ["me", "FAKE1"]},
    {"storage": [{"headers": {"Authorization": "Bearer FAKE1"}}]},
    {"url": "postgresql://me:FAKE1@localhost/x"},
    {"url": "redis://:FAKE1@localhost:1"},
    {"url": "mysql://me:FAKE1@FAKE1@localhost/x"},
    {"url": "zip://a.csv::s3://FAKE1:FAKE1/+FAKE1@bucket/a.zip"},
    {"url": f"https://ghp_{'FAKE1' * 7}@localhost/x.git"},
    {"url": "https://localhost/a?X-Amz-Date=FAKE1&X-Amz-Signature=FAKE1&more=FAKE1"},
    {"urls": ["https://localhost/a?sig=FAKE1 https://localhost/b?split=2&token=FAKE1"]},
    {"dsn": "host=localhost password='FAKE1 FAKE1' user=me"},
    {"shards": "pipe:curl -H 'Authorization: Bearer FAKE1' localhost/a.tar"},
    {"data_path": "https://me:FAKE1@localhost/a"},
]
ORDINARY = {
    **{"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "<pad>", "mask_token": "MASK"},
    **{"eos_token": "<|reserved_special_token_250|>", "pad_token_id": 0, "token": 103},
    **{"key": "image", "sort_key": "annotation_level_2_cell_type", "session_key": "session"},
    **{"use_auth_token": True, "password": None, "author": "me", "secret_weight": 2},
    **{"label_map": {"auth": 0, "pass": 1}, "session_tokens": 512},
    **{"low_pass": 8000, "forward_pass": "fast", "warmup_pass": True},
    **{"final_pass": 2, "pad_token": "reserved_special_token_0"},
    "revision": "0123456789abcdef0123456789abcdef01234567",
    "urls": [
        "http://localhost:80/a@b?split=train&key=image",
        "postgresql://localhost:5432/a?user=me@corp.invalid",
        "pipe:curl http://localhost:80 -u me@corp.invalid",
        "abfs://container@account/a",
        "hf://datasets/a/b@main",
        "zip://a.csv::s3://bucket/a@b",
        "${HOME}/a",
    ],
}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def with_options(folder, options, *overrides):
    return make_config(folder, "", *overrides, model=json.dumps({"name": "m:f", **options}))


def given(component):
    return call(component, lambda **options: options)


@pytest.mark.parametrize("options", SECRETS, ids=str)
def test_only_the_callable_gets_a_secret_and_it_may_change(tmp_path, options):
    config = with_options(tmp_path, options)
    assert given(config.model) == options
    assert "FAKE" not in dump_config(config) + str(config.resolved())
    rotated = with_options(tmp_path, json.loads(json.dumps(options).replace("FAKE1", "FAKE2")))
    released = copy.deepcopy(config.resolved())
    released["model"] |= options
    for saved in (config.resolved(), released):
        assert unsafe_changes(saved, rotated) == []
        changes = unsafe_changes(saved, make_config(tmp_path, model="m:g"))
        assert changes and "FAKE" not in str(changes)
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    stored = load_config(tmp_path / "stored.yaml")
    assert stored.resolved() == config.resolved()
    with pytest.raises(InputError, match="set the environment variable DPAR_MODEL_"):
        given(stored.model)


def test_ordinary_options_are_stored_as_they_are(tmp_path):
    config = with_options(tmp_path, ORDINARY)
    assert config.resolved()["model"] == {"name": "m:f", **ORDINARY}


def test_a_number_is_a_secret_only_as_a_password(tmp_path):
    config = with_options(tmp_path, {"password": 987654, "db_pass": 987654})
    assert "987654" not in dump_config(config)


@pytest.mark.parametrize("key", ["output", "init_weights"])
def test_a_reference_is_not_taken_for_a_folders_name(tmp_path, key):
    with pytest.raises(InputError, match=rf'on the command line: {key}="\$SCRATCH/'):
        make_config(tmp_path, key + ": /a/${env:SCRATCH}/run")


def test_the_rest_of_a_url_is_compared(tmp_path):
    saved = with_options(tmp_path, {"url": "db://me:FAKE1@localhost/a?token=FAKE1&n=1"}).resolved()
    for url in ("db://me:FAKE1@localhost/b?token=FAKE1&n=1", "db://me:x@localhost/a?token=x&n=2"):
        [change] = unsafe_changes(saved, with_options(tmp_path, {"url": url}))
        assert change.startswith('model.url: "db://${env:DPAR_MODEL_URL}@localhost/a?token=${')


def test_a_stored_config_takes_its_secrets_from_the_environment(tmp_path, monkeypatch):
    options = {"token": "FAKE1", "url": "db://me:FAKE2@localhost/a"}
    (tmp_path / "stored.yaml").write_text(dump_config(with_options(tmp_path, options)))
    monkeypatch.setenv("DPAR_MODEL_TOKEN", "FAKE1")
    monkeypatch.setenv("DPAR_MODEL_URL", "me:FAKE2")
    assert given(load_config(tmp_path / "stored.yaml").model) == options


def test_a_reference_makes_any_value_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("S", "FAKE1")
    options = {"licence": "${env:S}", "path": "${env:S}/a", "url": "db://me:${env:S}@localhost"}
    config = with_options(tmp_path, options)
    assert config.resolved()["model"] == {"name": "m:f", **options}
    written_out = {key: each.replace("${env:S}", "FAKE1") for key, each in options.items()}
    assert given(config.model) == written_out
    assert "FAKE" not in str(config.model.error("FAKE1 is refused"))

    saved = with_options(tmp_path, written_out | {"licence": "FAKE0", "token": "FAKE0"}).resolved()
    assert unsafe_changes(saved, config) == []
    changes = unsafe_changes(saved, with_options(tmp_path, options, "model.licence=a${env:S}"))
    assert changes == ['model.licence: (something else) -> "a${env:S}"']


@pytest.mark.parametrize(
    ("text", "override"),
    [
        ("callbacks: {name: mlflow, password: FAKE1}", None),
        (f"loss: {{token: {'FAKE1' * 40}}}", None),
        ('loss: {password: "FAKE\\"FAKE\\\\"}', None),
        ("loss:\n  password: *FAKE1", None),
        ("loss:\n  password: !FAKE1", None),
        ("loss:\n  password: !FAKE!1", None),
        ("loss:\n  password: 'FAKE1", None),
        ("loss: {name: mse, token:FAKE1}", None),
        ("output: s3://me:FAKE1@bucket/run", None),
        ("", "token=FAKE1"),
        ("", "data.token:FAKE1"),
        ("", "epochs.password=FAKE1 FAKE2"),
        ("", "data={name: digits, token: FAKE1"),
        ("", "data={token: FAKE1}"),
        ("", "seed=https://me:FAKE1@localhost"),
    ],
)
def test_no_mistake_shows_a_secret(tmp_path, text, override):
    with pytest.raises(InputError) as caught:
        make_config(tmp_path, text, *filter(None, [override]))
    assert "FAKE" not in str(caught.value)


def test_an_unquoted_reference_in_braces_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"put \$\{env:NAME\} in quotes"):
        make_config(tmp_path, "loss: {name: mse, token: ${env:T}}")
