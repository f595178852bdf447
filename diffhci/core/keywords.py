"""A job's options, stated once as the fields of a dataclass. Its signature, its docstring and its command follow.

This module, and those that state the options, import nothing heavy, so that ``--help`` is quick.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any


def number_or_path(text: str) -> float | str:
    """Return a word of the command line as a number if it is one, and otherwise as it is."""
    try:
        return float(text)
    except ValueError:
        return text


# The usual forms of an option on the command line, as keywords of argparse.
FLAG: dict[str, Any] = {"action": "store_true"}
NAME: dict[str, Any] = {"metavar": "NAME"}
FILE: dict[str, Any] = {"metavar": "FILE"}
FILES: dict[str, Any] = FILE | {"nargs": "+", "action": "extend"}
FOLDER: dict[str, Any] = {"metavar": "DIR"}
COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
NUMBER: dict[str, Any] = {"type": float, "metavar": "X"}
PAIR: dict[str, Any] = {"type": float, "nargs": 2, "metavar": ("X", "Y")}
CHANCE: dict[str, Any] = NUMBER | {"metavar": "P"}
RANGE: dict[str, Any] = PAIR | {"metavar": ("LOW", "HIGH")}
NUMBERS_OR_FILE: dict[str, Any] = {"type": number_or_path, "nargs": "+", "metavar": "X"}


def option(form: Mapping[str, Any] | None, text: str, *, default: Any = None, python: str = "", group: str = "") -> Any:
    """Return the field of an option.

    Args:
        form: The keywords of argparse for it, with ``flag`` if that is not its name. None keeps it off the command.
        text: Its help, in whole sentences. Double backquotes mark other options and literal words.
        default: Its value when it is left out.
        python: What the docstring says besides, of values that only Python can give.
        group: The heading under which ``--help`` lists it.
    """
    return dataclasses.field(default=default, metadata={"form": form, "text": text, "python": python, "group": group})


required = functools.partial(option, default=dataclasses.MISSING)
"""This returns the field of an argument that has no default."""


def among(kind: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of ``keywords`` that are fields of the dataclass ``kind``, and are not None."""
    return {own.name: keywords[own.name] for own in dataclasses.fields(kind) if keywords.get(own.name) is not None}


def takes[**P, Keywords, Result](
    kind: Callable[P, Keywords],
) -> Callable[[Callable[[Keywords], Result]], Callable[P, Result]]:
    """Turn a function of one dataclass into a function of that dataclass's fields.

    Type checkers and ``help`` see the fields as its parameters. Their help goes into its docstring, before ``Returns``.
    """

    def decorate(job: Callable[[Keywords], Result]) -> Callable[P, Result]:
        @functools.wraps(job)
        def public(*args: P.args, **keywords: P.kwargs) -> Result:
            return job(kind(*args, **keywords))

        signature, fields = inspect.signature(kind), vars(kind)["__dataclass_fields__"]
        entries = ("{}: {text} {python}".format(name, **fields[name].metadata) for name in signature.parameters)
        wrapper = textwrap.TextWrapper(116, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
        lines = map(wrapper.fill, entries)
        public.__doc__ = (inspect.getdoc(job) or "").replace("Returns:", "\n".join(["Args:", *lines, "", "Returns:"]))
        vars(public)["__signature__"] = signature.replace(return_annotation=job.__annotations__["return"])
        return public

    return decorate
