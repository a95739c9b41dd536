"""SentencePiece models and tiktoken files give the ids that their own libraries give, and what is lost is counted."""

import base64
import json
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, normalizers, pre_tokenizers

from longstride.data.base.errors import InputError
from longstride.data.corpus.conversion import byte_spellings
from longstride.data.corpus.tokenizer import load_tokenizer
from support.shards import open_data, write_source
from support.texts import documents_of, prepare_records

# Without the rules under its headings: a unigram model may put the pieces of such a run in any order.
MANUAL = [re.sub(r"(\S)\1\1+", "", text[:3000]) for _, text in sorted(topics.items())[:20]]
TEXTS = [*MANUAL[::4], "  naïve\t中文 🙂 </s> <|endoftext|> <sep> 1234567  \n\n x ", Path(__file__).read_text()]
AS_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "split_digits": True}


def train_sentencepiece(path, **options):
    with path.open("wb") as file:
        lines = iter("\n".join(MANUAL).splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=600, minloglevel=2, num_threads=1, **options
        )
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<sep>"], "add_dummy_prefix": False},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, "allow_whitespace_only_pieces": True, **AS_LLAMA},
        {"model_type": "bpe", "user_defined_symbols": ["<sep>"], "split_by_whitespace": False},
    ],
)
def test_a_sentencepiece_model_gives_its_own_ids(tmp_path, options):
    original = train_sentencepiece(tmp_path / "tokenizer.model", **options)
    prepare_records(tmp_path, TEXTS, "--tokenizer", tmp_path, "--bos", "dedup.near=off")
    assert documents_of(tmp_path / "out/train") == original.encode(TEXTS, add_bos=True, add_eos=True)


@pytest.mark.parametrize("rule", ["nmt_nfkc", "nfkc", "nmt_nfkc_cf", "identity"])
def test_accents_are_normalized_as_sentencepiece_does_it(tmp_path, rule):
    options = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
    original = train_sentencepiece(tmp_path / "a.model", normalization_rule_name=rule, **options)
    words = "Tiếng Việt|Ẹ̀kọ́|ｶﾞｷﾞ|한국어|がぎ|हिन्दी ज़रूर|কো|น้ำ|Ёж|a\r\nb|ª\u0301|\u0301a|™\ufe0f|Tiê\u0301ng Viê\u0323t"
    texts = [*words.split("|"), "\u0645\u0651\u064e\u062f"]  # Arabic is typed with its marks out of Unicode's order.
    ours = load_tokenizer(tmp_path / "a.model")
    for text in (*texts, *(unicodedata.normalize("NFD", text) for text in texts)):
        assert ours.encode(text).tolist() == original.encode(text), ascii(text)


def test_a_vocabulary_with_its_merges_is_a_tokenizer(tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(MANUAL, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(tmp_path))
    (merges := tmp_path / "merges.txt").write_bytes(merges.read_bytes().replace(b"\n", b"\r\n"))
    for path in (tmp_path, tmp_path / "vocab.json", merges):
        ours = load_tokenizer(path)
        assert (ours.eos_id, ours.encode(TEXTS[-2]).tolist()) == (0, trained.encode(TEXTS[-2]).ids)

    settings = {"eos_token": "<end>", "added_tokens_decoder": {"400": {"content": "<end>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).eos_id == 400
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "CLIPTokenizer"}))
    with pytest.raises(InputError, match="how it splits text is not known"):
        load_tokenizer(tmp_path)
    merges.unlink()
    with pytest.raises(InputError, match=r"Put its merges\.txt beside it"):
        load_tokenizer(tmp_path)


def test_a_sentencepiece_model_can_be_declared_for_other_tools_shards(tmp_path):
    original = train_sentencepiece(tmp_path / "a.model")
    docs = original.encode(MANUAL, add_eos=True)
    catalog = open_data(write_source(tmp_path / "corpus", docs) | {"tokenizer": str(tmp_path / "a.model")}).catalog
    assert catalog.load_tokenizer().decode(docs[0][:-1]) == original.decode(docs[0])


@pytest.mark.parametrize(
    "pattern",
    [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
        None,
    ],
)
def test_a_tiktoken_file_gives_its_own_ids(tmp_path, pattern, caplog):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([*MANUAL, "1234567 " * 99], 700, show_progress=False)
    spellings = byte_spellings()
    ranks = {bytes(map(spellings.index, token)): rank for token, rank in trained.get_vocab().items()}
    path = tmp_path / "mine.tiktoken"
    path.write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    if pattern is None:
        assert load_tokenizer(path).eos_id == 700 and "give it as pat_str" in caplog.text
        return
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pat_str": pattern}))
    original = tiktoken.Encoding("mine", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    report = prepare_records(tmp_path, TEXTS, "--tokenizer", path, "dedup.near=off")
    assert documents_of(tmp_path / "out/train") == [[*original.encode_ordinary(text), 700] for text in TEXTS]
    assert report["tokenizer_loss"]["lost_characters"] == 0


def test_the_report_says_what_a_tokenizer_loses(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "</s>": 1, "one": 2, "two": 3}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    report = prepare_records(tmp_path, ["one two", "One\ntwo", "one 中文"], "--tokenizer", tmp_path, "dedup.near=off")
    assert report["tokenizer_loss"] == {"characters": 20, "lost_characters": 5, "documents": 2, "unknown_tokens": 1}
    assert "loses or changes 5 of 20 characters (25.00%)" in (tmp_path / "out/report.txt").read_text()
