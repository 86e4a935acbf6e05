#!/bin/sh
# Four agents of one GPU each. From the project's folder, after scripts/install:
#   sbatch agents/slurm.sbatch FILE_WITH_TOKEN
#SBATCH --job-name=cloud-agents
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
# On this signal an agent hands its job back.
#SBATCH --signal=B:TERM@30
exec .venv/bin/cloud-agents agent --join "$1" --name "slurm-$SLURM_JOB_ID"
