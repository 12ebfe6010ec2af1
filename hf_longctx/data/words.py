"""Compares texts in any script by their words, whatever their case and their punctuation."""

import unicodedata

import regex

# These scripts put no space between words, or join endings to them, so each character is compared by itself.
_SYLLABLES = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Yi}"
_LETTERS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED = f"[{_SYLLABLES}{_LETTERS}]"
_WORD = regex.compile(
    r"\p{N}+(?:[.,]\p{N}+)*"  # a number is one word, so that 3 is not found in 3.5
    rf"|[\p{{L}}&&{_UNSPACED}]\p{{M}}*"
    rf"|[\p{{L}}--{_UNSPACED}][\p{{M}}[\p{{L}}--{_UNSPACED}]]*",  # vowel signs and accents belong to their word
    regex.VERSION1,
)
_LETTER = regex.compile(f"[{_LETTERS}]")
_LETTERS_PER_WORD = 4
# Joiners, soft hyphens, Arabic's stretching stroke, and the dot that Turkish İ leaves in lower case.
_SILENT = regex.compile(r"[\u200c\u200d\xad\u0640\p{Variation_Selector}]|(?<=i)\u0307")
_POWER = regex.compile("[⁰¹²³⁴-⁹]+")  # NFKC would make 106 of 10⁶


def words(text: str) -> list[str]:
    """Return a text's words, in one spelling."""
    folded = unicodedata.normalize("NFKC", _POWER.sub(r" \g<0>", text)).casefold()
    return _WORD.findall(_SILENT.sub("", folded))


def word_count(text: str) -> float:
    """About how many words a text has, also if its script has no spaces."""
    return sum(1 / _LETTERS_PER_WORD if _LETTER.match(word) else 1 for word in words(text))


def occurs(phrase: str, text: str, whole: bool = True) -> bool:
    """Whether the text has the phrase's words in a row. Unless `whole`, they may have a prefix or an ending there."""
    edge = " " if whole else ""
    return f"{edge}{' '.join(words(phrase))}{edge}" in f" {' '.join(words(text))} "
