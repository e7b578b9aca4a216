#!/bin/sh
# One run on this machine, on any number of ranks up to the number of nodes:
#
#   launch/workstation.sh RANKS CONFIG --out DIR [--resume] [--set SECTION.KEY=VALUE]...
#
# `kill -USR1 PID` saves a checkpoint and stops the run. It uses the active environment, or else
# the checkout's .venv.
set -eu
if [ $# -lt 2 ]; then
    echo "usage: $0 RANKS CONFIG --out DIR [options of ddl-mpi run]" >&2
    exit 2
fi
ranks=$1
shift
command -v ddl-mpi >/dev/null || PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH

# Open MPI refuses root, and more ranks than cores. MPICH ignores these variables, but would reject flags.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_rmaps_base_oversubscribe=1

# Unbound, so that a few ranks can still use all the cores for coding.
exec mpirun --bind-to none -n "$ranks" ddl-mpi run "$@"
