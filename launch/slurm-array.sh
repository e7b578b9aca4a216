#!/bin/bash
#SBATCH --job-name=ddl-mpi-study
#SBATCH --array=0-9
#SBATCH --ntasks=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#
# A study as a SLURM job array. Each task runs one share of the trials, and the last to finish writes the
# tables. Finished trials are kept, so after a time-out or a failure submit the same command again.
# It uses the active environment, or else ./.venv.
#
#   sbatch [--array=0-N] [--cpus-per-task=C] launch/slurm-array.sh CONFIG --out DIR [--set SECTION.KEY=VALUE]...
set -eu
command -v ddl-mpi >/dev/null || PATH=$SLURM_SUBMIT_DIR/.venv/bin:$PATH
step=${SLURM_ARRAY_TASK_STEP:-1}
part=$(((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN) / step))/$SLURM_ARRAY_TASK_COUNT
# In a list with gaps, such as --array=1,3,8, a task cannot know its place, so it takes whatever is free.
if ((${SLURM_ARRAY_TASK_MAX:--1} - SLURM_ARRAY_TASK_MIN != (SLURM_ARRAY_TASK_COUNT - 1) * step)); then
    part=any
fi
exec ddl-mpi study "$@" --part "$part" --jobs "${SLURM_CPUS_PER_TASK:-1}"
