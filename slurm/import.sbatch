#!/bin/bash
# Import as an array job, with no GPU. Arguments go to `onav import`; site details go to sbatch:
#
#   sbatch -p PARTITION --array=0-15 import.sbatch streamvln trajectory_data/R2R --out FRAMES
#
# The array must count from 0 without gaps. Whichever task ends last completes the folder.
# A minute before its time limit a task requeues itself. After a failure, submit the same again.
# Finished work is kept.
#SBATCH --job-name=onav-import
#SBATCH --array=0-3
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

exec onav import --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
