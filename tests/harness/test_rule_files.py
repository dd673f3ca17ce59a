"""A rule file that can't be read."""

import pytest


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1", "a broken link"])
def test_it_is_named_in_the_error(project, encoding):
    file = project.path / "rules/mine.py"
    if encoding == "a broken link":
        file.symlink_to("nowhere.py")
    else:
        file.write_text("REASON = 'trop lent à vérifier'\n", encoding=encoding)
    check = project.cli("check", project.executable("kernel", "exit 1"))
    assert check.returncode == 2
    assert str(file) in check.stderr
    assert ("as UTF-8" in check.stderr) == (encoding != "a broken link")
