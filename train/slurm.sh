#!/usr/bin/env bash
# One process for each GPU, from a folder that all the nodes share. Untested on a real cluster.
#
#   sbatch train/slurm.sh --config smollm/360m --mesh.fsdp 8
#
#SBATCH --job-name=tidar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# SIGTERM five minutes before the limit makes the job save and stop. Submit it again to resume.
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

# The first process to need a source packs it here, and the others wait for it.
export TIDAR_DATA_CACHE="${TIDAR_DATA_CACHE:-$PWD/runs/data}"
srun --kill-on-bad-exit=1 tidar train --distributed "$@"
