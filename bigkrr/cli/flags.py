"""A job's options as the flags of a command."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from bigkrr.jobs.options import FLAG, OPTIONS, SWITCH, Option

DEFAULTS = {"progress": True}  # Where a command differs from a `Job`.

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
    """Those that a command has in place of a job's. A list may be named in the plural."""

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
