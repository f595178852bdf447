"""The commands and their options. Each option is a keyword of the public function of the same name."""

import argparse
import dataclasses
import importlib.metadata
import re
from typing import Any, NoReturn

from diffhci.benchmarking.keywords import BenchmarkKeywords
from diffhci.io.frames.keywords import ReadKeywords
from diffhci.pipeline.keywords import CalibrateKeywords, JobKeywords, ReduceKeywords
from diffhci.pipeline.orbit.keywords import FitKeywords, SearchKeywords
from diffhci.surveys.keywords import SurveyKeywords

INSPECT_FOLDER = "diffhci-inspect"


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"diffhci: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all the commands. An option that is left out is not passed to the function."""
    parser = _Parser(prog="diffhci", description="Find planets beside bright stars, and measure their orbits.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("diffhci"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *keywords: type, default_out: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        out = _add_keywords(sub, JobKeywords, *keywords)["out"]
        out.default, out.required = default_out, not default_out
        return sub

    command("demo", "simulate JWST visits, and find a planet too faint for any one of them", default_out="diffhci-demo")
    command("run", "reduce, search and fit every epoch of a system").add_argument("system", metavar="SYSTEM.toml")
    command("calibrate", "fit the optical model to reference stars, for use on any target", CalibrateKeywords)
    look = "show what is read from some files, and both signs of their angles"
    command("inspect", look, ReadKeywords, default_out=INSPECT_FOLDER)
    command("reduce", "map the flux of a planet in one epoch, from its frames or its OIFITS files", ReduceKeywords)
    command("search", "look for planets along orbits, through several epochs' maps", SearchKeywords)
    command("fit", "sample orbits, fluxes and masses, from all that is known of a system", FitKeywords)
    command("benchmark", "compare methods at one false-alarm rate, on frozen data and injections", BenchmarkKeywords)
    command("survey", "reduce many systems on a Dask cluster, and infer how common planets are", SurveyKeywords)
    return parser


def _add_keywords(parser: argparse.ArgumentParser, *kinds: Any) -> dict[str, argparse.Action]:
    """Add an argument for each field of these dataclasses that has a form on the command line, and return them."""
    fields = {own.name: own for kind in kinds for own in dataclasses.fields(kind) if own.metadata["form"]}
    flags = {name: own.metadata["form"].get("flag", "--" + name.replace("_", "-")) for name, own in fields.items()}
    groups: dict[str, Any] = {"": parser}
    actions = {}
    for name, field in fields.items():
        form = {key: value for key, value in field.metadata["form"].items() if key != "flag"}
        text = re.sub(r"``(.+?)``", lambda word: str(flags.get(word[1], word[1])), field.metadata["text"])
        if type(field.default) in (int, float, tuple) and field.default != ():
            text += f" The default is {' '.join(re.findall(r'[-.\d]+', str(field.default)))}."
        if (title := field.metadata["group"]) not in groups:
            groups[title] = parser.add_argument_group(title)
        if named := bool(field.kw_only) or "flag" in field.metadata["form"]:
            form["required"] = field.default is dataclasses.MISSING
        actions[name] = groups[title].add_argument(*[flags[name]] * named, dest=name, **{"help": text} | form)
    return actions
