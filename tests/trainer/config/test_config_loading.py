import codecs
import operator

import pytest

from longstride.data.base import units
from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.trainer.config.loader import dump_config, load_config, shipped_configs

SHORT = """\
run: {dir: runs/demo, seed: 0}
model: {layers: 4, dim: 256, heads: 4, kv_heads: 4, mlp_dim: 768, vocab_size: 8192, compute_dtype: bfloat16}
data:
  seq_len: 256
  packing: document            # or stream
  sources:
    web: {path: corpus/网页, weight: 50}
    old: {path: old/train.bin, weight: 20, dtype: uint16, eos_id: 0}
train: {batch_size: 8, microbatches: 1, length: 100 steps}
optimizer: {lr: 3e-4}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, name="config.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / name, overrides)

    return load


def test_scalars_mean_what_their_keys_need(load):
    config = load(SHORT + 'log: {tensorboard: "false"}', "data.sources.no={path: 2026-12-25}", "run.seed=010")
    assert config.optimizer.lr == 3e-4 and config.log.tensorboard is False and config.run.seed == 10
    assert config.data.sources["no"].path.endswith("/2026-12-25")
    assert config.train.length == Span(100, "steps")


@pytest.mark.parametrize("name", shipped_configs())
def test_a_resolved_config_loads_to_the_same(load, name):
    config = load_config(name, ["run.time_limit=1h30m", "run.dir=null-ish: #1"])
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SHORT.encode(),
        SHORT.replace("\n", "\r\n"),
        SHORT.encode("utf-16"),
        "---\n" + SHORT + "checkpoint:\n\n...\n",
        SHORT.replace("100 steps", "100\N{NO-BREAK SPACE}Steps").replace("8192", "8_192"),
    ],
)
def test_editors_make_no_difference(load, saved):
    assert load(saved) == load(SHORT)


def test_merge_keys_tags_and_odd_names(load):
    sources = "a: &a {path: x, weight: 2}, null: {<<: *a, weight: !!int 3}, c: {<<: [{weight: 4}, *a]}"
    loaded = load(f"data: {{sources: {{{sources}}}}}").data.sources
    assert {name: source.weight for name, source in loaded.items()} == {"a": 2, "null": 3, "c": 4}
    assert len({source.path for source in loaded.values()}) == 1


def test_extends_merges_and_null_removes(load):
    load(SHORT, name="base.yaml")
    config = load("extends: base.yaml\nmodel: {layers: 2}\ndata: {sources: {old: null, web: {weight: 1}}}")
    assert (config.model.layers, config.model.dim) == (2, 256)
    assert {name: source.weight for name, source in config.data.sources.items()} == {"web": 1}


def test_a_file_may_extend_the_shipped_config_of_its_own_name(load):
    assert load("extends: smoke.yaml", name="smoke.yaml").model == load_config("smoke").model


def test_overrides_reach_into_lists_and_replace_groups(load):
    phases = "data.phases=[{after: 5 steps, batch_size: 16}]"
    config = load(SHORT, phases, "data.phases.0.batch_size=32", "data.sources={new: {path: a=b}}")
    assert config.data.phases[0].batch_size == 32 and list(config.data.sources) == ["new"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("optimiser: {lr: 1}", "unknown key optimiser. Did you mean optimizer?"),
        ("optimizer: {learning_rate: 1}", "Did you mean optimizer.lr?"),
        ("data: {sources: {web: {path: x, wieght: 1}}}", "Did you mean data.sources.web.weight?"),
        ("model: {batch_size: 1}", "Did you mean train.batch_size"),
        ("train.length: 5 steps", "nest it under `train:`"),
        ("run:\n  seed: 1\n  seed: 2", "line 3: duplicate key 'seed'; it is also on line 2"),
        ("train: {length: 100}", "needs a unit"),
        ("train: {length: 1h}", "needs a unit"),
        ("train: {length: '1,5M tokens'}", "is not a count"),
        ("checkpoint: {every: 10M}", "needs a unit"),
        ("checkpoint: {keep: 0}", "checkpoint.keep: this should be greater than or equal to 1"),
        ("model: {layers: true}", "is not a count"),
        ("optimizer: {lr: .nan}", "optimizer.lr"),
        ("model: 3", "must be a group of keys"),
        ("run:\n\tseed: 1", "Use spaces, not tabs"),
        ("run:\n  dir:\u00a0r\n  seed: 1", "Line 2 has a no-break space"),
        ("run:\n  dir：r\n  seed: 1", "Line 2 has a fullwidth colon"),
        ("train: {length: }", "train.length: this needs a value"),
        ('run: {dir: "caf\\udce9"}', "is not UTF-8"),
        ("", "is empty"),
        ("- a", "holds no keys"),
        (b"run: {dir: caf\xe9}", "line 1: this is not UTF-8"),
        ("extends: config.yaml", "there is no such config file"),
        ("extends: smok", "Did you mean smoke?"),
        ("run: {dir: r}\ncheckpoint: {archive: {path: r/archive}}", "inside run.dir"),
        pytest.param("a: " + "[" * 5000, "nests at most 32", id="deep"),
        pytest.param("a: &a [*a]", "nests at most 32", id="recursive"),
        pytest.param("#" * 1_000_001, "at most 1,000,000 bytes", id="large"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "at most 100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(load, content, complaint):
    with pytest.raises(InputError) as refusal:
        load(content)
    assert complaint in str(refusal.value)


def test_extends_in_a_circle_is_refused(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: config.yaml")
    with pytest.raises(InputError, match="circle"):
        load("extends: other.yaml")


@pytest.mark.parametrize(
    "override",
    [
        "checkpoint.archive.path=s3://name:hunter2@bucket/x",
        "checkpoint.archive.path=az://c/x?sv=1&sig=hunter2",
        "checkpoint.archive.options={secret: hunter2}",
        "checkpoint.archive.options={client_kwargs: {aws_secret_access_key: hunter2}}",
        "checkpoint.archive.options.endpoint_url=http://name:hunter2@127.0.0.1",
    ],
)
def test_a_credential_is_refused_and_not_repeated(load, override):
    with pytest.raises(InputError) as refusal:
        load(SHORT, override)
    assert "hunter2" not in str(refusal.value) and refusal.value.__cause__ is None


def test_units():
    assert [units.parse_bytes(text) for text in ("1 GB", "1GiB", "1.5 tb", "12 B")] == [10**9, 2**30, 15 * 10**11, 12]
    assert [units.parse_seconds(text) for text in ("1h30m", "90 s", "76 days")] == [5400, 90, 76 * 86400]
    assert [units.parse_count(text) for text in ("10T", "1.5B", "128,256", "1e6")] == [
        10**13,
        15 * 10**8,
        128256,
        10**6,
    ]
    assert units.parse_span("0.5s", time=True).seconds == 0.5


SIZES = ["data.seq_len", "train.batch_size", "eval.seq_len", "eval.batch_size"]
SIZES += [
    "model.dim",
    "model.mlp_dim",
    "model.vocab_size",
    "model.window",
    "model.loss_chunk",
    "mesh.fsdp",
    "cluster.hosts",
]


@pytest.mark.parametrize("key", SIZES)
def test_a_size_with_an_ambiguous_multiple_is_refused(load, key):
    for text, meanings in (("4k", "4096 or 4000"), ("1.5 K", "1536 or 1500"), ("1M", "1048576 or 1000000")):
        with pytest.raises(InputError, match=f"{key}: '{text}' could mean {meanings}"):
            load(SHORT, f"{key}={text}")
    read = [operator.attrgetter(key)(load(SHORT, f"{key}={text}")) for text in ("4Ki", "4000", "4,096")]
    assert read == [4096, 4000, 4096]


def test_a_count_of_tokens_or_steps_is_in_powers_of_ten(load):
    config = load(SHORT, "train.length=4k steps", "eval.max_tokens=2M")
    assert (config.train.length.amount, config.eval.max_tokens) == (4000, 2_000_000)
