"""Recognition of "train", "val" and "test" in names, across spellings and languages."""

import re
import unicodedata
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS_BY_PRIORITY: tuple[Split, ...] = ("test", "val", "train")
"""A photo that is assigned to several splits takes the first."""

# Matched as whole words without diacritics, so that "latest" and "interval" are not splits.
_WORDS: dict[Split, str] = {
    "train": r"train(?:ing)?(?:val|aug)?|trn|xunlian|entrenamiento|entrainement|apprentissage"
    r"|trein(?:o|amento)|addestramento|trening\w*|egitim|latih|pelatihan|обуч\w+|трениров\w+|треин",
    "val": r"val(?:id(?:ate|ation|acion|acao|ierung|azione|atie|asi)?)?|minival|dev|yanzheng|walidac\w+"
    r"|dogrulama|валид\w*|провер\w+",
    "test": r"test(?:ing|e|ow\w+)?|tst|eval(?:uation|uacion)?|holdout|heldout|unseen|ceshi|prueba|prova|essai"
    r"|uji|pengujian|тест\w*",
}
# Matched anywhere in a name: these scripts have no word separators, or the term has several words.
_SUBSTRINGS: dict[Split, str] = {
    "train": r"(?:训练|訓練)(?:验证|驗證)?集?|学習|トレーニング|훈련|학습|تدريب|ฝึก|प्रशिक्षण|hu[aấ]n.?luy[eệ]n",
    "val": r"验证集?|驗證集?|検証|バリデーション|검증|تحقق",
    "test": r"测试集?|測試集?|评估|评测|テスト|評価|試験|테스트|평가|시험|اختبار|ทดสอบ|परीक्षण"
    r"|ki[eể]m.?(?:tra|th[uử])|h[eo]ld[ _-]out",
}
GENERIC_WORDS = (
    r"datasets?|daten(?:satz)?|data|sets?|folders?|dirs?|lists?|files?|names?|ids?|splits?|samples?|ji"
    r"|数据集?|數據集?|資料集?|列表|データ|用|데이터"
)
"""Words that add nothing to a split's name, as in test_data and train_list."""
_AFFIX = rf"{GENERIC_WORDS}|images?|imgs?|photos?|pics?|masks?|labels?|gt|bilder|tongues?"
_COMPOUNDS: dict[Split, re.Pattern[str]] = {
    split: re.compile(rf"({_AFFIX})?(?:{words})s?({_AFFIX})?({_AFFIX})?([ab]?\d*)")
    for split, words in _WORDS.items()
}
_CAMEL_CASE_WORD = re.compile(r"(?:Train(?:ing)?|Val(?:id(?:ation)?)?|Test(?:ing)?|Eval)(?![a-z])")
_CAMEL_CASE_PREFIX = re.compile(r"\b(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?=[A-Z][a-z])")
# As in nnU-Net's imagesTr and imagesTs, and in DUTS-TR and DUTS-TE.
_ABBREVIATION = re.compile(r"(?:(?<=images)|(?<=labels))(?i:t[rs])$|(?<=[-_])T[RES]$")


def tokenize_name(name: str) -> list[str]:
    """Split a name into case-folded words, with each spelling of a split replaced by its `Split` value.

    Args:
        name: A directory's name or a file's stem.

    Returns:
        The words: "TestDataset" gives ["test", "dataset"], and "训练集2" gives ["train", "2"].
    """
    text = _ABBREVIATION.sub(lambda match: " train" if match[0].lower() == "tr" else " test", name)
    text = fold_text(_CAMEL_CASE_PREFIX.sub(r"\g<0> ", _CAMEL_CASE_WORD.sub(r" \g<0> ", text)))
    for split, pattern in _SUBSTRINGS.items():
        text = re.sub(pattern, f" {split} ", text)
    return [part for word in re.findall(r"[^\W_]+", text) for part in _expand_word(word)]


def find_split(words: list[str]) -> Split | None:
    """Return the split that `tokenize_name`'s words name. train_val is "train"; train_test names none."""
    if "train" in words:
        return None if "test" in words else "train"
    return "test" if "test" in words else "val" if "val" in words else None


def fold_text(text: str) -> str:
    """Normalize letter case, surrounding whitespace and Unicode composition, which differs on macOS."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def _expand_word(word: str) -> list[str]:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
    for split, pattern in _COMPOUNDS.items():
        if match := pattern.fullmatch(unicodedata.normalize("NFC", plain)):
            prefix, *suffixes = match.groups()
            return [part for part in (prefix, split, *suffixes) if part]
    return [word]
