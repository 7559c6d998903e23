"""What a program written against a release may use."""

import argparse
import inspect
from pathlib import Path

import workbench as wb
from workbench import cli

RELEASED = Path(__file__).parent / "fixtures" / "public.txt"


def arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}: {each.name}{position}{default}"


def surface():
    for name in wb.__all__:
        value = getattr(wb, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        yield from [name] if is_error else arguments(name, value)
    (commands,) = (
        each for each in cli.parser()._actions if isinstance(each, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        yield from (
            f"workbench {command} {(each.option_strings or [each.dest])[-1]}"
            for each in parser._actions
        )


def test_every_released_argument_and_flag_is_still_there():
    assert not set(RELEASED.read_text("utf-8").splitlines()) - set(surface())


def test_whatever_is_public_is_listed_and_in_the_manual():
    assert not set(surface()) - set(RELEASED.read_text("utf-8").splitlines())
    manual = "".join(page.read_text("utf-8") for page in RELEASED.parents[2].glob("docs/*.md"))
    assert [name for name in dir(wb) if name not in manual] == []
