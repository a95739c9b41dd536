"""A shard that is edited between two jobs is told from one that was only touched or copied."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from longstride.data.base.errors import InputError
from longstride.data.corpus import opening
from longstride.data.corpus.manifest import write_corpus
from longstride.data.sampling import checksums
from longstride.data.sampling.recipe import Recipe, continue_recipe
from support import shards
from support.shards import documents, open_data, write_source

DOCS = documents(600)


@pytest.fixture(autouse=True)
def _no_source_is_small(monkeypatch):
    monkeypatch.setattr(opening, "SMALL_SOURCE_BYTES", 0)


@pytest.fixture(params=["ours", "megatron", "raw", "numpy", "datatrove"])
def source(request, tmp_path):
    if request.param == "ours":
        return {"path": str(write_corpus(tmp_path / "corpus", DOCS, shard_tokens=len(shards.flat(DOCS)) // 2))}
    return write_source(tmp_path / "corpus", DOCS, request.param, shards=2)


def job(source, saved=None, accept_changes=False):
    """The recipe that a job would save."""
    opened = open_data(source)
    recipe = continue_recipe(saved, opened.recipe, 5, accept_changes=accept_changes) if saved else opened.recipe
    read = saved.stocks if saved else {}
    stocks = checksums.with_files(recipe.stocks, opened.catalog.sources, read, accept_changes=accept_changes)
    return Recipe.from_json(json.loads(json.dumps(replace(recipe, stocks=stocks).to_json())))


def first_shard(source, tmp_path):
    return tmp_path / "corpus" / open_data(source).catalog.sources["only"].shards[0].name


def touch(path):
    os.utime(path, (path.stat().st_mtime + 9,) * 2)


def edit(path, offset=None):
    """By default a token that no sample holds."""
    content = bytearray(path.read_bytes())
    content[len(content) // 32 * 8 if offset is None else offset] ^= 1
    path.write_bytes(content)
    touch(path)


def copied(source, tmp_path):
    return source | {"path": str(shutil.copytree(tmp_path / "corpus", tmp_path / "copy", copy_function=shutil.copy))}


@pytest.mark.parametrize("accept_changes", [False, True])
def test_an_edit_is_refused_in_place_and_in_a_copy(source, tmp_path, accept_changes):
    saved = job(source, job(source))
    edit(shard := first_shard(source, tmp_path))
    for now in (source, copied(source, tmp_path)):
        with pytest.raises(InputError, match=f"the tokens of .*{shard.name} changed"):
            job(now, saved, accept_changes)


def test_a_touch_or_a_copy_resumes_and_is_read_only_once(source, tmp_path, monkeypatch):
    saved = job(source)
    touch(first_shard(source, tmp_path))
    assert job(source, saved) == saved
    again = job(copy := copied(source, tmp_path), saved)
    monkeypatch.delattr(checksums, "file_sha256")
    assert job(copy, again) == saved


def test_an_edited_index_or_mask_must_be_accepted(tmp_path):
    source = write_source(tmp_path, DOCS, "datatrove")
    (tmp_path / "00000.ds.loss").write_bytes(b"\1" * len(shards.flat(DOCS)))
    saved = job(source)
    for name, part in (("00000.ds.loss", "loss mask"), ("00000.ds.index", "document boundaries")):
        edit(tmp_path / name)
        with pytest.raises(InputError, match=f"the {part} of"):
            job(source, saved)
        saved = job(source, job(source, saved, accept_changes=True))


def test_past_the_limits_a_new_time_must_be_accepted_unless_the_whole_source_was_copied(source, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "FIRST_HASH_BYTES", 0)
    monkeypatch.setattr(checksums, "REHASH_BYTES", 0)
    monkeypatch.delattr(checksums, "file_sha256")
    saved = job(source)
    assert job(copied(source, tmp_path), saved) == saved
    touch(first_shard(source, tmp_path))
    with pytest.raises(InputError, match=r"(?s)1 of its shards.*cannot be compared whole.*--accept-changes"):
        job(source, saved)
    assert job(source, job(source, saved, accept_changes=True)) == saved


def test_a_recipe_that_recorded_no_files_is_held_to_the_manifest(tmp_path):
    source = {"path": str(write_corpus(tmp_path / "corpus", DOCS))}
    saved = open_data(source).recipe
    assert job(source, saved) == saved
    edit(tmp_path / "corpus/00000.bin")
    with pytest.raises(InputError, match="the tokens of"):
        job(source, saved)


def test_on_s3_an_edit_is_refused_and_the_url_is_not_recorded(tmp_path, s3):
    folder, bucket = write_corpus(tmp_path / "corpus", DOCS), s3.new_bucket()
    for path in folder.iterdir():
        s3.filesystem.put(str(path), f"{bucket}/{path.name}")
    saved = job(source := {"path": bucket, "storage_options": {"endpoint_url": s3.endpoint}})
    assert bucket not in json.dumps(saved.to_json())
    edit(folder / "00000.bin")
    s3.filesystem.put(str(folder / "00000.bin"), f"{bucket}/00000.bin")
    with pytest.raises(InputError, match="the tokens of"):
        job(source, saved)
