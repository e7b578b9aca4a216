"""Ranks on two hosts that share a cable and the software, but no data, results or memory."""

import json
import shlex

import numpy as np
import pytest

from ddl_mpi.storage.shards import write_shard
from tests.cluster.namespaces import Machine
from tests.cluster.runs import arguments, has_unbroken_bits, summary

pytestmark = pytest.mark.system

# Both exist only inside the namespaces that are made below.
ADDRESSES = {"east": "10.77.0.1", "west": "10.77.0.2"}

# Arguments: the host's name, the test's folder, and the shards that it keeps. Each host then sees its own
# folder in place of the test's.
HOST = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount -t tmpfs memory /dev/shm
mkdir -p "$2/$1/shards" "$2/$1/tmp"
for node in "${@:3}"; do cp "$2/shards/node-$node.h5" "$2/$1/shards"; done
mount --bind "$2/$1" "$2"
"""


def test_each_host_reads_only_its_own_shards(ddl, tmp_path):
    random = np.random.default_rng(0)
    for node in range(4):
        write_shard(tmp_path / "shards" / f"node-{node}.h5", [random.standard_normal((300, 20))], 20, float)
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    east, west = Machine(ddl, HOST, "east", tmp_path, 0, 1), Machine(ddl, HOST, "west", tmp_path, 2, 3)
    ends = (("name", "cable", "netns", machine.pid) for machine in (east, west))
    ddl.command("ip", "link", "add", *next(ends), "type", "veth", "peer", *next(ends))
    for machine, address in zip((east, west), ADDRESSES.values(), strict=True):
        machine.run("ip", "address", "add", f"{address}/24", "dev", "cable")
        machine.run("ip", "link", "set", "cable", "up")
    assert west.run("ls", tmp_path / "shards").stdout.split() == ["node-2.h5", "node-3.h5"]

    # Stands in for ssh, which is called with a host and a command line.
    for name in ADDRESSES:
        remote_shell = tmp_path / name / "remote-shell"
        remote_shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(west.enter)} sh -c "$*"\n')
        remote_shell.chmod(0o755)
    launcher = ("mpirun", "--host", "east:2,west:1", "-n", 3, "--bind-to", "none", "--mca", "btl", "self,tcp")
    env = {"PRTE_MCA_plm_ssh_agent": str(tmp_path / "remote-shell"), "TMPDIR": str(tmp_path / "tmp")}
    settings = ("data.source=shards", f"data.path={tmp_path / 'shards'}")
    for iterations in (5, 12):
        words = arguments(tmp_path / "run", *settings, f"iterations={iterations}")
        done = east.run(*launcher, "ddl-mpi", "run", *words, "--resume", env=env)

    assert "resuming after iteration" in done.stderr
    assert not (tmp_path / "west" / "run").exists()
    assert has_unbroken_bits(tmp_path / "east" / "run", *settings)
    # Half of the ring's links cross the cable.
    traffic = json.loads(east.run("ip", "-json", "-stats", "link", "show", "cable").stdout)[0]["stats64"]
    assert (
        traffic["rx"]["bytes"] + traffic["tx"]["bytes"] > summary(tmp_path / "east" / "run")["bytes_sent"] / 2
    )
