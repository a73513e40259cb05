"""Starts programs on the stand-in, in one process or in two on loopback."""

import socket
import sys

from tests.helpers import ROOT, run_python

SCRIPTS = ROOT / "tests" / "stand_in" / "scripts"
STAND_IN = "-m", "npujax.torch"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun():
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return "-m", "torch.distributed.run", "--nproc-per-node=2", *address


def launch(*args, cwd, **environment):
    offline = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    return run_python(*args, cwd=cwd, **offline, **environment)
