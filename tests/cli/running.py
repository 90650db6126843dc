import json
import shlex

from click.testing import CliRunner

from bigkrr.cli import main


def bigkrr(line, status=0):
    """What the command prints; with --json, as an object."""
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line and not status else result.output
