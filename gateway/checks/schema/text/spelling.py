"""Writes a tamed tree in the pattern dialect of llama.cpp's converter.

That dialect describes the JSON text between the quotes, not the string: it copies classes into the grammar
as they are, so a quote, a backslash or a control character must be spelt as its JSON escape.
"""

import json
import string
from itertools import islice
from math import inf

from gateway.checks import charsets
from gateway.checks.charsets import Charset
from gateway.checks.schema.text.expressions import Alternation, CharClass, Node, Repeat, Sequence

# Small vocabularies lack the lead bytes of the unassigned planes, and a state that no token continues kills.
_UNASSIGNED: Charset = ((0x40000, 0xDFFFF),)
_ESCAPED = charsets.union([(0, 0x1F), *charsets.of('"\\\x7f')])
_SHORT_ESCAPES = {0x22: '"', 0x5C: r"\\", 0x08: "b", 0x0C: "f", 0x0A: "n", 0x0D: "r", 0x09: "t"}
# The converter applies a quantifier to the wrong span after an escape or a multi-byte character.
_BARE = frozenset(string.ascii_letters + string.digits + " !#%&',-/:;<=>@_`~")


def spell(node: Node) -> str:
    return f"^{_part(node)}$"


def _part(node: Node) -> str:
    match node:
        case CharClass():
            return _characters(node.members)
        case Sequence():
            return "".join(map(_part, node.items))
        case Alternation():
            return "(" + "|".join(map(_part, node.items)) + ")"
        case Repeat():
            body = _part(node.item)
            if not isinstance(node.item, CharClass | Alternation):
                body = f"({body})"
            return body + _quantifier(node, heavy="{" in body or len(body) > 1000)
    raise AssertionError("anchors are tamed away")


def _quantifier(node: Repeat, heavy: bool) -> str:
    sign = {(0, 1): "?", (0, inf): "*", (1, inf): "+"}.get((node.least, node.most))
    # Braces move their operand to a rule of its own, where it no longer counts against the repetition limit.
    if sign and not heavy:
        return sign
    if node.least == node.most:
        return f"{{{node.least}}}"
    return f"{{{node.least},{'' if node.most == inf else int(node.most)}}}"


def _characters(members: Charset) -> str:
    if members[0][0] == members[-1][1] and chr(members[0][0]) in _BARE:
        return chr(members[0][0])
    forms = []
    raw = charsets.minus(members, _ESCAPED)
    if plain := charsets.minus(raw, charsets.union(_UNASSIGNED + charsets.SURROGATES)):
        negate = raw[-1][1] == charsets.LAST and raw[0][0] < 0x7F
        forms.append(f"[^{_spans(charsets.complement(raw))}]" if negate else f"[{_spans(plain)}]")
    if short := "".join(form for code, form in _SHORT_ESCAPES.items() if charsets.contains(members, code)):
        forms.append(rf"[\\][{short}]")
    if not forms:
        spans = charsets.minus(members, charsets.SURROGATES)
        codes = islice((code for low, high in spans for code in range(low, high + 1)), 32)
        forms = [_long_escape(chr(code)) for code in codes]
    return forms[0] if plain and len(forms) == 1 else "(" + "|".join(forms) + ")"


def _long_escape(character: str) -> str:
    escape = r"\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
    return escape.replace("\\", r"[\\]")


def _spans(members: Charset) -> str:
    return "".join(_point(low) if low == high else f"{_point(low)}-{_point(high)}" for low, high in members)


def _point(code: int) -> str:
    character = chr(code)
    if code > 0xFFFF or (character.isprintable() and character not in "\\[]^-"):
        return character
    return f"\\x{code:02X}" if code < 0x100 else f"\\u{code:04X}"
