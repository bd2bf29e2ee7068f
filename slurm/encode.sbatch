#!/bin/bash
# Encode as an array job. Arguments go to `onav encode`; site details go to sbatch:
#
#   sbatch -p PARTITION --array=0-15 encode.sbatch \
#       --config mp3d-rim --data FRAMES --out SHARDS
#
# The array must count from 0 without gaps. Whichever task ends last completes the folder.
# A minute before its time limit a task requeues itself. After a failure, submit the same again.
# Finished work is kept.
#SBATCH --job-name=onav-encode
#SBATCH --array=0-3
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

exec onav encode --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
