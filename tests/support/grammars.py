"""Seeded generators of GBNF: valid, malformed and hazardous."""

import random

_STRINGS = [
    '"a"',
    '"b"',
    '"ab"',
    '"-"',
    '" "',
    '"("',
    '")"',
    '"yes"',
    r'"\n"',
    r'"\x41"',
    '"é"',
    '"日本"',
    '""',
]
_CLASSES = ["[ab]", "[a-z]", "[0-9]", "[^a]", r'[^"\\]', r"[ \t\n]", "[-+]", "[a-]", "[ぁ-ゟ]", "."]
_COUNTS = ["*", "+", "?", "?", "{2}", "{0,3}", "{1,}", "{2,4}", "{ 1 , 2 }"]
_DEBRIS = [*"\"[]()|{}*+?\\#_<>!^-,:=' \n\r\t\0", "::=", "\ufeff", r"\d", r"\x4", "{0}", "[]", "\n|", "root"]
_DEAD_ENDS = [
    "[z-a]",
    r'"\x00"',
    r'"\x04"',
    r'"\uD800"',
    r'"\U00110000"',
    r'"\U00050000"',
    r"[^\x00-\U0010FFFF]",
    "<[9999999]>",
    "<[4294967297]>",
    "<|im_end|>",
    "<[0]>",
    '" " !<[5]>*',
]


def random_grammar(rng: random.Random) -> str:
    """Half are well formed, though not always safe. The rest are damaged, or built to do harm."""
    return rng.choice([well_formed, well_formed, damaged, hazardous])(rng)


def well_formed(rng: random.Random, terminals: list[str] = _STRINGS + _CLASSES) -> str:
    names = ["root", "item", "sub-item", "R2"][: rng.randint(1, 4)]

    def choice(depth: int, later: list[str]) -> str:
        return rng.choice([" | ", "|", " |\n  "]).join(
            sequence(depth, later) for _ in range(rng.randint(1, 3))
        )

    def sequence(depth: int, later: list[str]) -> str:
        # Calls that open a sequence mostly go to later rules, or nearly everything would be left-recursive.
        return " ".join(
            item(depth, later if place == 0 and rng.random() < 0.95 else names)
            for place in range(rng.randint(1, 3))
        )

    def item(depth: int, callable_: list[str]) -> str:
        roll = rng.random()
        if roll < 0.15 and depth < 3:
            text = f"({choice(depth + 1, callable_)})"
        else:
            text = rng.choice(callable_ if roll < 0.4 and callable_ else terminals)
        return text + rng.choice(_COUNTS) if text != '""' and rng.random() < 0.25 else text

    lines = [f"{name} ::= {choice(0, names[index + 1 :])}" for index, name in enumerate(names)]
    return rng.choice(["\n", "\n\n", " # note\n", "\r\n"]).join(lines)


def damaged(rng: random.Random) -> str:
    text = well_formed(rng)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *_DEBRIS]) + text[at + rng.randint(0, 2) :]
    return text or "?"


def hazardous(rng: random.Random) -> str:
    char = rng.choice(['"a"', '"-"', '" "', "[a-z]", "[^x]"])
    levels, depth = rng.randint(12, 40), rng.choice([1500, 20_000, 60_000])
    return rng.choice(
        [
            f"root ::= {rng.choice(['', char])} {rng.choice(_DEAD_ENDS)}",
            f'root ::= a root "x" | "y"\na ::= b\nb ::= {char} |',
            f"root ::= a\na ::= {char}? b\nb ::= root {char} | {char}",
            f"root ::= ({char}{rng.choice('*?')}){rng.choice(['*', '+', '{2,}'])}",
            f"root ::= {char}{{{rng.randint(3, 9)},{rng.randint(0, 2)}}}",
            f"root ::= {char}{{0,{rng.choice([1999, 2000, 100_000, 2**31, 10**30])}}}",
            f"root ::= (({char}{{{levels * 9}}}){{300}}){{300}}",
            f"root ::= {char} root",
            f"root ::= {'(' * depth}{char}{')' * depth}",
            f'root ::= {char} root "b" | {char} root "c" | "."',
            f'root ::= a\na ::= {char} a "1" | {char} b "2" | "y"\nb ::= {char} a "3" | {char} b "4" | "z"',
            f"root ::= ({char} | {char}){{1,{levels}}}",
            f'root ::= ({char}? | "b"?){{{levels}}}',
            f"root ::= word{{1,1000}}\nword ::= {char}{{1,1000}}",
            ladder(levels, '{next} "a" | {next} "b"'),
            ladder(levels, "{next} | {next}"),
            ladder(levels, "{next}? {next}?"),
            ladder(depth // 2, "{next}"),
        ]
    )


def ladder(levels: int, body: str) -> str:
    """Rules r0, r1 and so on, each with the same body, in which {next} is the rule after it."""
    rules = (f"r{level} ::= {body.format(next=f'r{level + 1}')}\n" for level in range(levels))
    return f'root ::= r0\n{"".join(rules)}r{levels} ::= "x"'
