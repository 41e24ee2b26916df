"""Small tokenizers, built as the real English and multilingual ones are."""

import functools
import itertools
import shutil
import unicodedata

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import modalign
from modalign.encoders import can_read, check_readable, choose_text_encoder, load_encoder
from modalign.encoders.text import train_tokenizer
from modalign.errors import ModalignError
from modalign.settings import PRESETS
from modalign.training import run
from tests.encoders.samples import picture, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

ENGLISH = ["a dog runs on the grass", "two children play on the beach", "the red circle"]
GERMAN = ["ein Hund rennt über die Wiese", "zwei Kinder spielen am Strand"]
FOREIGN = {
    "Chinese": ["一只狗在草地上奔跑", "红色的圆"],
    "Japanese": ["犬が芝生の上を走っている", "こどもがあそんでいる"],
    "Thai": ["สุนัขวิ่งบนสนามหญ้า", "ผู้ชายขี่จักรยาน"],
    "Korean": ["개가 잔디 위를 달린다", "빨간 원"],
    "Russian": ["собака бежит по траве", "красный круг"],
    "Greek": ["ένας σκύλος τρέχει στο γρασίδι", "κόκκινος κύκλος"],
    "Arabic": ["كلب يركض على العشب", "دائرة حمراء"],
    "Hindi": ["एक कुत्ता घास पर दौड़ रहा है", "लाल वृत्त"],
}
ALL = [*ENGLISH, *GERMAN, *itertools.chain(*FOREIGN.values())]


def word_pieces():
    """English words and, as in BERT's vocabulary, the single letters of most alphabets."""
    spelled = " ".join(text for text in ALL if text not in FOREIGN["Chinese"] + FOREIGN["Thai"])
    letters = sorted(set(unicodedata.normalize("NFD", spelled.lower() + "abcdefghijklmnopqrstuvwxyz")))
    pieces = dict.fromkeys(["[UNK]", *" ".join(ENGLISH).split(), *letters, *(f"##{one}" for one in letters)])
    tokenizer = Tokenizer(models.WordPiece({piece: place for place, piece in enumerate(pieces)}))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def sentence_pieces():
    """Whole words of every language, and enough Cyrillic ones to have learned that script."""
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["[UNK]"], initial_alphabet=list("ёщ"), show_progress=False)
    tokenizer.train_from_iterator([*ALL, *map("".join, itertools.permutations("абвгд", 4))], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    tokenizers = {
        "letters": word_pieces,
        "bytes": lambda: train_tokenizer(ENGLISH),
        "only bytes": lambda: train_tokenizer([]),
        "multilingual": sentence_pieces,
    }

    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp("tokenizer")
        shutil.copytree(tiny_checkpoint("llama"), folder, dirs_exist_ok=True)
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers[kind](), unk_token="[UNK]")
        fast.save_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder, vocab_size=len(fast))
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        return str(folder)

    return build


@pytest.fixture(scope="module")
def encoder_of(folder_of):
    return functools.cache(lambda kind: load_encoder(folder_of(kind)))


@pytest.mark.parametrize("language", FOREIGN)
def test_an_english_encoder_cannot_read_another_script_but_the_others_can(encoder_of, language):
    for texts in (FOREIGN[language], FOREIGN[language] + ENGLISH, *FOREIGN[language]):
        assert not can_read(encoder_of("letters"), texts) and not can_read(encoder_of("bytes"), texts)
        assert can_read(encoder_of("multilingual"), texts) and can_read(encoder_of("only bytes"), texts)
        assert can_read(tiny_encoder("scratch-text", "text"), texts)


@pytest.mark.parametrize("kind", ["letters", "bytes"])
@pytest.mark.parametrize(
    "texts",
    [
        "🐕",
        "a dog 🐕🐕🐕",
        "spicy 麻婆豆腐",
        "red борщ",
        "собака",
        "寿司",
        "déjà vu",
        "α β rays on grass",
        "𝐫𝐞𝐝 𝐝𝐨𝐠",
    ]
    + ["", [], GERMAN, [f"a dog {number}" for number in range(30)] + FOREIGN["Russian"]],
)
def test_an_emoji_a_foreign_word_or_a_stray_caption_fails_nothing(encoder_of, kind, texts):
    check_readable(encoder_of(kind), texts)


def test_short_words_pass_where_the_vocabulary_knows_their_script(encoder_of):
    assert can_read(encoder_of("multilingual"), "ёж и щи")


def test_labels_of_one_foreign_word_each_cannot_be_read(encoder_of):
    assert not can_read(encoder_of("letters"), ["собака", "круг", "собака"])


def test_the_error_names_the_encoder_the_script_and_a_remedy(encoder_of, folder_of):
    with pytest.raises(
        ModalignError, match="cannot read the query: .* breaks Cyrillic .*multilingual"
    ) as raised:
        check_readable(encoder_of("letters"), "красный круг", "the query")
    assert folder_of("letters") in str(raised.value)


def test_a_search_refuses_a_query_that_its_encoder_cannot_read(tmp_path):
    picture(20, 20).save(tmp_path / "a.png")
    index = modalign.index(str(tiny_checkpoint("siglip")), tmp_path, tmp_path / "index")
    assert len(index.search("a red 寿司 🐕")) == 1
    with pytest.raises(ModalignError, match="cannot read the query: .* Chinese or Japanese"):
        index.search(["a dog", "一只狗在草地上奔跑"])


def test_a_preset_keeps_its_first_encoder_for_english_and_opens_no_other(folder_of, capsys):
    first = folder_of("letters")
    capsys.readouterr()
    assert choose_text_encoder([first, "/no/such/folder"], ENGLISH) == first
    assert not capsys.readouterr().err


@pytest.mark.parametrize("captions", [GERMAN, FOREIGN["Chinese"], FOREIGN["Korean"] + ENGLISH])
def test_a_preset_changes_its_encoder_for_another_language_and_says_so(folder_of, captions, capsys):
    candidates = [folder_of(kind) for kind in ("letters", "bytes", "multilingual")]
    assert choose_text_encoder(candidates, captions) == candidates[-1]
    assert f"Using the text encoder {candidates[-1]}" in capsys.readouterr().err


def test_a_preset_with_no_encoder_that_can_read(folder_of):
    assert choose_text_encoder([folder_of("letters"), "scratch"], FOREIGN["Thai"]) == "scratch"
    with pytest.raises(ModalignError, match="cannot read the captions"):
        choose_text_encoder([folder_of("letters")], FOREIGN["Thai"])


@pytest.mark.parametrize("language", ["Chinese", "Russian"])
def test_a_preset_trains_with_an_encoder_that_reads_the_captions(
    folder_of, language, tmp_path, monkeypatch, capsys
):
    english, multilingual = str(folder_of("letters")), str(folder_of("multilingual"))
    monkeypatch.setitem(
        PRESETS, "fast", {"text_encoder": english, "image_encoder": str(tiny_checkpoint("dinov2"))}
    )
    monkeypatch.setattr(run, "MULTILINGUAL", multilingual)
    random = np.random.default_rng(0)
    rows = [
        (random.integers(256, size=(9, 9, 3), dtype=np.uint8), FOREIGN[language][n % 2]) for n in range(20)
    ]

    model = modalign.train(rows, fusion="cca", out=tmp_path / "preset")
    assert model.spec.encoders["text"].name == multilingual
    assert f"Using the text encoder {multilingual}" in capsys.readouterr().err
    with pytest.raises(ModalignError, match="cannot read the captions"):
        modalign.train(rows, fusion="cca", text_encoder=english, out=tmp_path / "named")
    assert not (tmp_path / "named").exists()
