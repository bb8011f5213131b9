"""Using an integration without its extra gives an error that names the extra."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from ctxladder.hosts.dsh.setup.executables import DSH_INSTALL_COMMAND


@pytest.mark.parametrize(
    ("package", "extra", "statement"),
    [
        ("langchain", "langchain", "import ctxladder.langchain"),
        ("pydantic_ai", "pydantic-ai", "import ctxladder.pydantic_ai"),
        ("mcp", "mcp", "from ctxladder.cli import main; sys.argv[1:] = ['mcp']; main()"),
    ],
)
def test_missing_extra_error_has_install_command(package, extra, statement):
    program = f"import sys; sys.modules[{package!r}] = None; {statement}"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 1
    assert f'pip install ".[{extra}]"' in process.stderr.splitlines()[-1]
    assert extra != "mcp" or len(process.stderr.splitlines()) == 1


def test_dsh_install_command_matches_dsh_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert DSH_INSTALL_COMMAND.split()[2:] == project["project"]["optional-dependencies"]["dsh"]
