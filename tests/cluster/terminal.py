"""The command line and job files, as tests use them."""

import json

from click.testing import CliRunner

from bigkrr.cli import main


def bigkrr(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def write_job_file(folder, base=(), **keys):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{name} = {written(item)}" for name, item in value.items()) + "}"
        return json.dumps(value)

    path = folder / "job.toml"
    path.write_text("".join(f"{name} = {written(value)}\n" for name, value in {**dict(base), **keys}.items()))
    return path
