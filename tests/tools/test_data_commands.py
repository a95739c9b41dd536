import json
import subprocess
import sys

import numpy as np
import pytest

from longstride.data.corpus import inspection
from longstride.data.corpus.manifest import write_corpus
from support.commands import call
from support.samples import SAMPLES, write_sample
from support.shards import config_file, documents, open_data, patch, write_source

DOCS = documents(300)
ARRAYS = ("tokens", "labels", "positions", "segment_ids", "loss_mask")


def inspect(source, *more):
    flags = [part for key, value in source.items() if key != "path" for part in (f"--{key.replace('_', '-')}", value)]
    return call("data", "inspect", source["path"], *flags, *more)


@pytest.mark.parametrize("name", SAMPLES)
def test_inspect_counts_what_other_tools_wrote(tmp_path, name):
    source, docs = write_sample(tmp_path, name)
    report = inspect(source, "--verify", "--json").expect(0).json
    lengths = sorted(map(len, docs))
    assert name.startswith(report["format"])
    assert (report["tokens"], report["documents"], report["verified"]) == (sum(lengths), len(docs), True)
    assert [report["lengths"][key] for key in ("min", "median", "max")] == [
        lengths[i] for i in (0, len(docs) // 2 - 1, -1)
    ]
    assert [sample["tokens"] for sample in report["samples"]] == [document[:48] for document in docs[:3]]
    ends = {"eos_id": None, "bos_id": docs[0][0]} if "llmc" in name else {"eos_id": docs[0][-1], "bos_id": None}
    assert report["separator"] == ends


def test_inspect_decodes_samples_and_keeps_them_text(tmp_path):
    corpus = write_corpus(tmp_path, ["[bold]naïve[/bold]", "\x1b[2J second"], tokenizer="bytes")
    out = call("data", "inspect", corpus).expect(0).out
    assert "'[bold]naïve[/bold]<eos>'" in out and "documents end with 256" in out
    assert "\x1b" not in out


def test_inspect_says_what_it_does_not_know(tmp_path, monkeypatch):
    source = write_source(tmp_path, DOCS, "raw")
    assert "--dtype" in call("data", "inspect", tmp_path).expect(2).err
    assert "--eos-id" in call("data", "inspect", tmp_path, "--dtype", "uint16").expect(0).out
    assert "not both" in inspect(source, "--bos-id", 1).expect(2).err
    monkeypatch.setattr(inspection, "SURVEY_TOKENS", 1000)
    monkeypatch.setattr("longstride.data.corpus.reader._CHUNK_TOKENS", 333)
    assert inspect(source, "--json").expect(0).json["documents"] is None
    assert "of the first" in inspect(source).expect(0).out
    assert inspect(source, "--json", "--verify").expect(0).json["documents"] == len(DOCS)


@pytest.mark.parametrize(("name", "offset"), [("00001.bin", 1400), ("00001.idx", 50)])
def test_verify_finds_a_changed_byte_that_opening_does_not(tmp_path, name, offset):
    source = {"path": write_corpus(tmp_path, DOCS, dtype="uint16", shard_tokens=3000)}
    assert inspect(source, "--verify", "--json").expect(0).json["checksummed"] == len(list(tmp_path.glob("*.bin")))
    patch(tmp_path / name, offset, bytes([(tmp_path / name).read_bytes()[offset] ^ 1]))
    result = inspect(source, "--verify", "--json").expect(1)
    assert result.json["verified"] is False
    assert f"{name} does not match its checksum" in result.err


def test_verify_without_checksums_still_checks_ids_and_the_index(tmp_path):
    source = write_source(tmp_path, DOCS)
    assert "0 of 1 shards have checksums; the largest id is 999" in inspect(source, "--verify").expect(0).out
    patch(tmp_path / "00000.idx", 34 + 4 * 70, b"\x7f")
    assert "sequence 71 does not follow on" in inspect(source, "--verify").expect(1).err
    patch(tmp_path / "00000.bin", 1400, b"\xff\xff")
    assert "token 65,535 at offset 700" in inspect(source, "--verify", "--vocab-size", 1000).expect(1).err


def sparse_source(folder, tokens, files=1):
    folder.mkdir()
    for number in range(files):
        with open(folder / f"{number:04d}.bin", "wb") as file:
            file.write(b"\2")  # Zeros alone would be refused as a mask.
            file.truncate(2 * tokens // files)
    return {"path": str(folder), "dtype": "uint16", "eos_id": 0}


def test_plan_gives_the_worked_mixture_and_fails_past_a_limit_on_epochs(tmp_path):
    stocks = {"a": (8, 50), "b": (1, 30), "c": (1, 20)}
    sources = {n: sparse_source(tmp_path / n, stock * 10**6) | {"weight": w} for n, (stock, w) in stocks.items()}
    config = config_file(tmp_path, sources, seq_len=100, length="20M tokens")
    report = call("data", "plan", config, "--json").expect(0).json["sources"].values()
    assert [(source["tokens_drawn"], source["share"]) for source in report] == [
        (10**7, 0.5),
        (6 * 10**6, 0.3),
        (4 * 10**6, 0.2),
    ]
    assert [source["epochs"] for source in report] == pytest.approx([1.25, 6, 4], rel=2e-4)
    result = call("data", "plan", config, "data.max_epochs=5").expect(2)
    assert "target share" in result.out and "source b would be read for 6" in result.err
    assert not (tmp_path / "run").exists()


def test_plan_lists_each_phase(tmp_path):
    sources = {"a": write_source(tmp_path / "a", DOCS), "b": write_source(tmp_path / "b", DOCS) | {"weight": 0}}
    config = config_file(tmp_path, sources, phases=[{"after": "4 steps", "weights": {"b": 2}, "batch_size": 2}])
    report = call("data", "plan", config, "--json").expect(0).json
    drawn = [{name: source["tokens_drawn"] for name, source in phase["sources"].items()} for phase in report["phases"]]
    assert drawn == [{"a": 256}, {"a": 64, "b": 128}]
    assert report["sources"]["b"]["share_asked"] == pytest.approx(128 / 448)
    assert "Steps 5 to 10: 2 rows of 16" in call("data", "plan", config).expect(0).out


def test_show_gives_the_batch_that_the_loader_gives(tmp_path):
    sources = {kind: write_source(tmp_path / kind, DOCS, kind, shards=2) for kind in ("megatron", "raw")}
    config = config_file(tmp_path, sources)
    rows = call("data", "show", config, "--step", 7, "--json").expect(0).json["rows"]
    assert [[row[name] for row in rows] for name in ARRAYS] == open_data(sources).batches(7)[-1]
    assert all(np.fromfile(row["shard"], "u2")[row["offset"]] == row["tokens"][0] for row in rows)
    assert call("data", "show", config, "--step", 7, "--row", 2, "--json").expect(0).json["rows"] == [rows[2]]
    assert "has rows 0 to 3" in call("data", "show", config, "--row", 4).expect(2).err
    call("data", "show", config, "--step", 0).expect(2)


def test_show_lays_a_boundary_out_side_by_side(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", ["a" * 99 + "\x1b", "b" * 99], tokenizer="bytes")
    config = config_file(tmp_path, {"text": {"path": str(corpus)}}, seq_len=200, batch_size=1)
    out = call("data", "show", config).expect(0).out
    lines = [line.split() for line in out.splitlines()]
    boundary = lines.index(["100", "256", "'<eos>'", "98", "100", "1", "no"])
    assert lines[boundary + 1] == ["101", "98", "'b'", "98", "0", "2", "yes"]
    assert "\x1b" not in out and len(lines) < 40
    assert len(call("data", "show", config, "--all").expect(0).out.splitlines()) > 200


def test_five_trillion_tokens_are_shown_and_planned_without_jax(tmp_path):
    sources = {"web": sparse_source(tmp_path / "web", 5 * 10**12, files=5000)}
    config = config_file(tmp_path, sources, seq_len=8192, batch_size=512, length="10T tokens")
    script = (
        "import sys; from longstride.tools.cli import run\n"
        "assert run(['data', 'show', sys.argv[1], '--step', '2000000', '--row', '511', '--json']) == 0\n"
        "assert run(['data', 'plan', sys.argv[1], '--json']) == 0\n"
        "assert not {'jax', 'grain'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", script, config], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    shown, planned = map(json.loads, done.stdout.splitlines())
    assert (shown["rows"][0]["epoch"], len(shown["rows"][0]["tokens"])) == (1, 8192)
    assert planned["sources"]["web"]["tokens_drawn"] == -(-(10**13) // 2**22) * 2**22
    assert planned["sources"]["web"]["epochs"] == pytest.approx(2)
