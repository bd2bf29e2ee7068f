#!/bin/bash
# Score a run's snapshots while it trains. Arguments go to `onav eval`; site details go to sbatch:
#
#   sbatch -p PARTITION --dependency=after:TRAINING_JOB score.sbatch \
#       --policy RUN --episodes EPISODES --scenes SCENES --out RUN/scores
#
# It ends when the run has finished and every snapshot has its scores. A minute before its time
# limit it requeues itself. After a failure, submit the same again. Finished work is kept.
#SBATCH --job-name=onav-score
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

exec onav eval --snapshots --follow "$@"
