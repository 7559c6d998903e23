"""The functions in a source of C's family, as far as its text tells. Macros are not expanded."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|^[ \t]*\#(?:\\\n|[^\n])*""",
    re.DOTALL | re.MULTILINE,
)
_SCOPE = re.compile(r"\b(?:namespace[\w\s:]*|extern\s*)$")  # whose braces hold more functions
_NAME = re.compile(r"(\w+)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\s*(?:const|noexcept)?\s*$")


@dataclass(frozen=True)
class Definition:
    name: str
    head: str  # all that comes before its body
    start: int
    end: int


def code(text: str) -> str:
    """With spaces for comments, strings and directives."""
    return _NOT_CODE.sub(lambda match: _spaces(match[0]), text)


def definitions(text: str) -> Iterator[Definition]:
    plain, depth, start, body = code(text), 0, 0, 0
    for mark in re.finditer(r"[{};]", plain):
        if depth == 0 and (mark[0] != "{" or _SCOPE.search(plain[start : mark.start()])):
            start = mark.end()
        elif mark[0] == "{":
            depth, body = depth + 1, body if depth else mark.start()
        elif mark[0] == "}" and not (depth := depth - 1):
            if name := _NAME.search(plain[start:body]):
                yield Definition(name[1], plain[start:body], start, mark.end())
            start = mark.end()


def without(text: str, is_unwanted: Callable[[Definition], bool]) -> str:
    """The same lines and directives, with spaces where those functions were."""
    for each in filter(is_unwanted, list(definitions(text))):
        pieces = re.split(f"({_NOT_CODE.pattern})", text[each.start : each.end], flags=re.S | re.M)
        kept = "".join(
            piece if i % 2 and piece[0] not in "\"'" else _spaces(piece)
            for i, piece in enumerate(pieces)
        )
        text = text[: each.start] + kept + text[each.end :]
    return text


def included(text: str, flags: Sequence[str]) -> set[str]:
    """The files that it may include, at any depth, from this folder and those that `-I` names."""
    named = re.findall(r"""(?:^|\s)-I\s*(?:"([^"]+)"|(\S+))""", " ".join(flags))
    folders = [
        Path(),
        *(Path(a or b) for a, b in named),
        *(Path(x[2:]) for x in flags if x[:2] == "-I"),
    ]
    found: set[Path] = set()
    waiting = [(text, Path())]
    while waiting:
        text, own = waiting.pop()
        for name in re.findall(r'#\s*include\s*["<]([^">\n]+)', text):
            for file in {(folder / name).resolve() for folder in (own, *folders)} - found:
                if file.is_file():
                    found.add(file)
                    waiting.append((file.read_text("utf-8", "replace"), file.parent))
    return set(map(str, found))


def _spaces(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)
