"""The JSON values whose conversion is known before they are read, as regular expressions for Java and for Python."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Template

NUMBER = r"-?(?:0|[1-9]\d{0,99})(?:\.\d+)?(?:[eE][+-]?\d+)?"
# Letters, digits and most symbols must be unescaped, so that other patterns can recognise them.
_CODE_POINT = r"(?!00[2-7]|d[89a-f])[\da-f]{4}|00(?:2[67]|3[c-e])|d[89ab][\da-f]{2}(?-i:\\u)d[c-f][\da-f]{2}"
# A greedy quantifier is several times faster than a possessive one, but Java 8 recurses whenever the UTF-16 length of
# a character changes. It therefore matches only the Basic Multilingual Plane.
_BMP_TEXT = '[^"\\\\\U00010000-\U0010ffff]*'  # not raw, since Java has no \U
STRING = rf'"{_BMP_TEXT}(?:(?:\\(?:["\\/bfnrt]|u(?i:{_CODE_POINT}))|[^\x00-\uffff]){_BMP_TEXT})*+"'
SCALAR = f"{STRING}|{NUMBER}|true|false"  # each group costs time, so the user of a pattern adds one


@dataclass(frozen=True)
class Conversion:
    """Converts a value to the same text as the producer's rules. It never rejects one."""

    parse_token: Callable[[Template], Template]  # from the JSON token to a BIGINT
    format_number: Callable[[Template], Template]
    example: str  # of a result


@dataclass(frozen=True)
class Encoding:
    """The non-null tokens that match `pattern`. Without a conversion, no rule of the producer applies to them."""

    pattern: str = SCALAR
    conversion: Conversion | None = None
