"""xdist's workers over real ssh, against a server of the test's own on the loopback."""

import os
import shutil
import socket
import subprocess
import sys
from collections import Counter

import pytest

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs OpenSSH, which .ci/run installs"),
]
KERNEL = """
echo "$SSH_CONNECTION" >> connections
case "$*" in
  *"-b 5 "*) kill -9 $PPID; exit;;
  *"-b 7 "*) echo 'Checks........: FAILED'; exit 1;;
esac
echo 'Checks........: SUCCESS'
"""
SWEEP = """
from fmha_harness import *

def needs_the_gate(case, kernel):
    return None if "SM90_USE_IMMA" in kernel.host.gates else Skip("the gate did not travel")

test_it = Sweep(grid(batch=list(range(1, 21))), rules=needs_the_gate)
"""


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def ssh_config(tmp_path, eventually):
    """Starts the server, and gives a client's configuration in which it is `box`. Nothing else is read."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        "AuthenticationMethods publickey\nPidFile none\nStrictModes no\nSetEnv CUDA_VISIBLE_DEVICES=-1\n"
    )
    (tmp_path / "known").write_text(f"box {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh").write_text(
        f"Host box\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias box\nUserKnownHostsFile {tmp_path}/known\n"
        f"IdentityFile {tmp_path}/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        os.makedirs(
            "/run/sshd", exist_ok=True
        )  # root's sshd needs it, and a container has no init to make it
    with subprocess.Popen([SSHD, "-D", "-e", "-f", tmp_path / "sshd"]) as server:
        try:
            assert eventually(lambda: server.poll() is not None or listens(port))
            assert server.poll() is None
            yield tmp_path / "ssh"
        finally:
            server.terminate()


def test_a_sweep_runs_over_ssh_and_a_lost_worker_is_replaced(project, ssh_config, tmp_path, monkeypatch):
    monkeypatch.setenv("SM90_USE_IMMA", "1")
    shutil.rmtree(project.path / "tests")
    project.write("tests/test_it.py", SWEEP)
    kernel = project.executable("bin/fmha.exe", KERNEL)
    remote = shutil.copytree(project.path, tmp_path / "remote")
    kernel.unlink()
    workers = f"2*ssh=box//ssh_config={ssh_config}//python={sys.executable}//chdir={remote}"
    result = project.pytest("--dist=load", f"--tx={workers}")
    assert (result.ret, "no longer answers" in result.stdout.str()) == (1, False)
    assert Counter(case["outcome"] for case in project.cases()) == {"passed": 18, "mismatch": 1, "error": 1}
    assert project.lines()[-1]["complete"]
    connections = set((remote / "connections").read_text().splitlines())
    assert len(connections) >= 2
    assert all(connection.startswith("127.0.0.1 ") for connection in connections)
