"""The environment of a launch. Compiled code can read any variable unseen, so nearly all of them count."""

import os
import re

Environment = dict[bytes, bytes]

_OF_A_SHELL = (
    rb"_|PWD|OLDPWD|SHLVL|PS\d|PROMPT_COMMAND|HOSTNAME|COLUMNS|LINES|TERM|COLORTERM|LS_COLORS|GPG_TTY|"
    rb"DISPLAY|XAUTHORITY|WINDOW|WINDOWID|STY|TMUX|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|"
    rb"(SSH|TMUX|TERM|ITERM|KITTY|VSCODE|GNOME_TERMINAL|XDG_SESSION|DBUS_SESSION|WT|PYTEST)_.*"
)
_OF_A_JOB = (
    rb"(CI|GITLAB|GITHUB|ACTIONS|RUNNER|BUILDKITE|CIRCLE|TRAVIS|JENKINS|HUDSON|AGENT|SYSTEM|KUBERNETES)_.*|"
    rb"(SLURM|SLURMD|PBS|LSB|SGE)_.*|BUILD_(ID|BUILDID|NUMBER|BUILDNUMBER|TAG|URL|DISPLAY_NAME)|"
    rb"JOB_(ID|NAME|URL)|RUN_\w+_URL|EXECUTOR_NUMBER|NODE_NAME|WORKSPACE|"
    rb"TMPDIR|TORCH_HOME|TORCH_EXTENSIONS_DIR|(TORCHINDUCTOR|TRITON)_CACHE_DIR|"
    rb"CUDA_VISIBLE_DEVICES|NVIDIA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ROCR_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
_OF_A_SESSION = re.compile(_OF_A_SHELL + b"|" + _OF_A_JOB)


def environment() -> Environment:
    """Without the name of the running test, which pytest changes all the time."""
    # Going through the mapping's own methods would cost a tenth of a small launch.
    now = dict(getattr(os.environb, "_data", os.environb))
    now.pop(b"PYTEST_CURRENT_TEST", None)
    return now


def names_a_session(variable: bytes) -> bool:
    """Whether it only says which terminal or job this is, or which folders and GPUs that was given."""
    return bool(_OF_A_SESSION.fullmatch(variable))
