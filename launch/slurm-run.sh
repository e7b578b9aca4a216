#!/bin/bash
#SBATCH --job-name=ddl-mpi
#SBATCH --ntasks=30
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# One run under SLURM. Two minutes before its time limit it saves a checkpoint, goes back into the queue,
# and later continues with the same bits. It uses the active environment, or else ./.venv.
#
#   sbatch [--ntasks=N] [--time=T] launch/slurm-run.sh CONFIG --out DIR [--set SECTION.KEY=VALUE]...
#
# mpirun suits any MPI library. To use srun, set LAUNCHER to "srun --mpi=pmix" for Open MPI, or to
# "srun --mpi=pmi2" for MPICH.
set -u
command -v ddl-mpi >/dev/null || PATH=$SLURM_SUBMIT_DIR/.venv/bin:$PATH
read -ra launcher <<<"${LAUNCHER:-mpirun --bind-to none -n $SLURM_NTASKS}"
export SLURM_KILL_BAD_EXIT=1

# The ranks watch for a file, since not every launcher passes signals on: Intel MPI's mpirun dies of them.
# It is enough that rank 0, which runs on this host, can see it.
scratch=$(mktemp -d) || exit
trap 'rm -r "$scratch"' EXIT
trap 'warned=true interrupted=true; touch "$scratch/stop"' USR1

# In the background, since bash runs no trap while it waits for a command in the foreground.
warned=false interrupted=true
"${launcher[@]}" env DDL_MPI_STOP_FILE="$scratch/stop" ddl-mpi run "$@" --resume &
job=$!
while $interrupted; do
    interrupted=false
    wait "$job"
    status=$?
done

# After the warning, the launcher may also report a rank that it killed because another had left with 75.
if ((status == 75)) || { $warned && ((status > 128)); }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
