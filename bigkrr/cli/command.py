"""What every command shares: help in sections, and a check that its places are apart."""

from typing import Any

import click

from bigkrr.jobs.options import OPTIONS, SEARCH_OPTIONS

SECTIONS = {
    "own": "Options",
    "search": "What to try, and how to judge it",
    "columns": "Columns",
    "reading": "Reading text",
    "rows": "Rows",
    "model": "The model",
    "solving": "Solving",
    "resources": "Resources",
    "output": "Output",
}
MOST_FLAGS_IN_ONE_LIST = 8


class Command(click.Command):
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
