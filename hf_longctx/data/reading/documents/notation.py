"""Writes as plain text what a page shows by position or by counting."""

import re
import string

_ORDINAL = re.compile(r"st|nd|rd|th|er|re|ème")
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


def script(text: str, sign: str) -> str:
    """Write raised text after the sign "^", or lowered text after "_", as TeX does: 10^6, 10^{-3} and H_2O.

    What cannot be misread stays as it is, such as the end of "2nd", a dagger or "[4]".
    """
    core = text.strip()
    if not any(map(str.isalnum, core)) or core.startswith("[") or (sign == "^" and _ORDINAL.fullmatch(core)):
        return text
    return text.replace(core, sign + (core if len(core) == 1 or core.isdecimal() else f"{{{core}}}"), 1)


def box(is_ticked: bool) -> str:
    return "☒" if is_ticked else "☐"


def numeral(number: int, style: str) -> str:
    """Write the number of a list's item in one of HTML's styles: 1, a, A, i or I."""
    if style.lower() not in ("a", "i") or not 0 < number < 4000:
        return str(number)
    written = ""
    if style.lower() == "i":
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            written += letters * count
    while number:
        number, letter = divmod(number - 1, 26)
        written = string.ascii_lowercase[letter] + written
    return written.upper() if style.isupper() else written
