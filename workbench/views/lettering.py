"""Users' names in pictures: in a font that has their letters, and within the picture's edges."""

from functools import cache
from typing import Any

from matplotlib import font_manager


def legible(text: str) -> str:
    """A letter that no installed font has is spelled as Python would, so names stay distinct."""
    return "".join(c if c == "\n" or _family(c) else ascii(c)[1:-1] for c in text)


def letter(label: Any) -> None:
    """Give a matplotlib Text the fonts that it needs."""
    text = label.get_text()
    letters = set(text) - {"\n"}
    if text.isascii() and all(map(str.isprintable, letters)):
        return
    if not all(_has(font_manager.findfont(label.get_fontproperties()), each) for each in letters):
        families = sorted(filter(None, map(_family, letters)))
        # Their bold faces, if they have any, may lack what the regular ones have.
        label.set(text=legible(text), weight="normal")
        label.set_fontfamily(list(dict.fromkeys([*label.get_fontfamily(), *families])))


def fit(label: Any, width: float, renderer: Any, ending: float = 0) -> None:
    """Cut the lines of a Text that would run over this many pixels.

    `ending` is the share of what is kept that comes from a line's end.
    """
    font, lines = label.get_fontproperties(), []
    for line in label.get_text().split("\n"):
        while (taken := renderer.get_text_width_height_descent(line, font, False)[0]) > width:
            kept = min(int(len(line) * width / taken), len(line) - 2)
            last = int(kept * ending)
            line = f"{line[: kept - last]}…{line[len(line) - last :]}"
        lines.append(line)
    label.set_text("\n".join(lines))


@cache
def _family(character: str) -> str | None:
    usual = font_manager.findfont(font_manager.FontProperties())
    for font in sorted(font_manager.fontManager.ttflist, key=lambda each: each.fname != usual):
        # The Last Resort font has a box for every letter, and TeX's have their own encodings.
        if not font.name.startswith(("Last Resort", "cm")) and _has(font.fname, character):
            regular = font_manager.findfont(font_manager.FontProperties(family=[font.name]))
            if _has(regular, character):
                return font.name
    return None


def _has(file: str, character: str) -> bool:
    try:
        index = font_manager.get_font(file).get_char_index(ord(character))
    except (OSError, RuntimeError):  # matplotlib's list of fonts is older than the disk
        return False
    return character.isprintable() and index != 0
