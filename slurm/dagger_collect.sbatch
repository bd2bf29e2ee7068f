#!/bin/bash
# One round's collection, as an array job. dagger.sh submits it.
#
# The array must count from 0 without gaps. Whichever task ends last completes the round.
# A minute before its time limit a task requeues itself.
#SBATCH --job-name=onav-collect
#SBATCH --array=0-3
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

command=dagger
if [[ ${1:-} == dagger || ${1:-} == reinforce ]]; then
    command=$1
    shift
fi
exec onav "$command" --only collect --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
