"""Set-up for the tests of shrinking, diagnosis, grouping, the page and timing."""

import sys
from types import SimpleNamespace

import pytest

# pytester forgets what a test imports, and numpy, which these use, can't be imported twice.
from fmha_harness.cli import compare, main, report, rules, shrink  # noqa: F401

_STAND_IN = """
value() {{ wanted=$1; shift; while [ $# -gt 1 ]; do [ "$1" = "$wanted" ] && found=$2; shift; done; }}
has() {{ case " $flags " in *" $1 "*) return 0;; esac; return 1; }}
wrong() {{ echo "Checks........: FAILED"; exit 1; }}
refuse() {{ echo "Unsupported config: $1" >&2; exit 134; }}
flags="$*"
echo "$flags" >> "$0.log"
value -s "$@"; s=$found; value -d "$@"; d=$found; value -b "$@"; b=$found; value -h "$@"; h=$found
{body}
has -skip-checks && echo "Checks........: DISABLED" || echo "Checks........: SUCCESS"
"""


@pytest.fixture
def stand_in(project):
    """A binary whose behaviour is a few lines of shell. It logs each launch beside itself."""
    return lambda body, name="k.exe": project.executable(name, _STAND_IN.format(body=body))


@pytest.fixture
def command(project, capsys):
    """The command line in this process, which is ten times quicker than a new one."""

    def run(*args):
        capsys.readouterr()
        before = set(sys.modules)
        code = main(list(map(str, args)))
        for name in [n for n in set(sys.modules) - before if n.startswith(("rules", "_fmha_rules"))]:
            del sys.modules[name]  # the next command may meet other rules
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
