"""A job's options as the flags of a command, and the sections of its help."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from bigkrr.jobs.options import FLAG, OPTIONS, SEARCH_OPTIONS, SWITCH, Option

DEFAULTS = {"progress": True}  # Where a command differs from a `Job`.
SECTIONS = {
    "own": "Options",
    "search": "What to try, and how to judge it",
    "columns": "Columns",
    "reading": "Reading text",
    "rows": "Rows",
    "model": "The model",
    "route": "Exact or approximate",
    "solving": "Solving",
    "resources": "Resources",
    "output": "Output",
}
MOST_FLAGS_IN_ONE_LIST = 8

data_argument = click.argument("data", nargs=-1, required=True)
LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def job_flags(names: Iterable[str], required: Iterable[str] = (), **helps: str) -> Callable[[Any], Any]:
    """Add these options to a command. Their values arrive as typed, for `read_settings` to check."""

    def decorate(command: Any) -> Any:
        for name in reversed(list(names)):
            command = _flag(OPTIONS[name], helps.get(name), name in required)(command)
        return command

    return decorate


def own_flags(options: Mapping[str, Option]) -> Callable[[Any], Any]:
    """Add options that a command has in place of a job's. One that takes a list also gets a plural flag."""

    def decorate(command: Any) -> Any:
        for option in reversed(list(options.values())):
            command = _flag(option, None, False, *[f"{option.flag}s"] * option.kind.repeats)(command)
        return command

    return decorate


def plot_flag(text: str) -> Callable[[Any], Any]:
    def check(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
        if path is not None:
            from bigkrr.jobs.plots import require_plottable

            require_plottable(path)
        return path

    return click.option("--plot", metavar="FILE", callback=check, help=f"{text}, as .png, .svg or .pdf.")


def _flag(option: Option, text: str | None, required: bool, *aliases: str) -> Callable[[Any], Any]:
    text = text or option.help
    if option.kind is SWITCH:
        both = f"{option.flag}/--no-{option.flag[2:]}"
        return click.option(
            both, default=DEFAULTS.get(option.name, option.default), show_default=True, help=text
        )
    if option.kind is FLAG:
        return click.option(option.flag, is_flag=True, help=text)
    default = ",".join(option.default) if isinstance(option.default, tuple) else option.default
    return click.option(
        option.flag,
        *aliases,
        metavar=option.kind.metavar,
        multiple=option.kind.repeats,
        required=required,
        callback=lambda context, parameter, value: None if value == () else value,
        help=text if option.default in (None, ()) else f"{text}  [default: {default}]",
    )


class Command(click.Command):
    """A command that lists its flags in sections, and refuses outputs that overlap its inputs."""

    @classmethod
    def of(cls, plain: click.Command) -> "Command":
        return cls(plain.name, None, plain.callback, plain.params, plain.help, hidden=plain.hidden)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option)]
        sections: dict[str, list[tuple[str, str]]] = {section: [] for section in SECTIONS}
        for flag in flags:
            if record := flag.get_help_record(ctx):
                is_long = len(flags) > MOST_FLAGS_IN_ONE_LIST
                sections[self._section_of(flag.name or "") if is_long else "own"].append(record)
        for section, records in sections.items():
            if records:
                with formatter.section(SECTIONS[section]):
                    formatter.write_dl(records)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.keys() & {"model", "plot"}:  # A job checks its other places itself.
            from bigkrr.jobs.overlaps import require_apart

            require_apart(ctx.params)
        return super().invoke(ctx)

    def _section_of(self, name: str) -> str:
        if self.name == "tune" and name in SEARCH_OPTIONS:
            return "search"
        if name in OPTIONS:
            return OPTIONS[name].group
        return "output" if name in ("as_json", "plot", "help") else "own"
