"""The TOML files in ``models/``: instruments and fit recipes. A user's edited copy works the same way."""

import tomllib
from pathlib import Path
from typing import Any

from diffhci.core.errors import InputError

MODELS = Path(__file__).parents[1] / "models"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"No such file: {path}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def read_model(path: Path) -> dict[str, Any]:
    """A model's tables, laid over those of the file that its ``extends`` key names.

    That file is looked for beside this one, and then in ``models/``.
    """
    model = read_toml(path)
    if "extends" not in model:
        return model
    name = model.pop("extends")
    beside = path.parent / name
    return _merged(read_model(beside if beside.is_file() and not beside.samefile(path) else MODELS / name), model)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key in changes if isinstance(changes[key], dict) and key in base}
    return base | changes | {key: _merged(base[key], changes[key]) for key in nested}
