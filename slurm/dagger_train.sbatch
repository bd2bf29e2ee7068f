#!/bin/bash
# One round's training, with a rank for each GPU. dagger.sh submits it.
#
# Three minutes before its time limit the job saves and requeues itself.
#SBATCH --job-name=onav-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

command=dagger
if [[ ${1:-} == dagger || ${1:-} == reinforce ]]; then
    command=$1
    shift
fi
# When the job is preempted, this shell must outlive the ranks while they save.
trap : TERM
# NCCL must see the other ranks' GPUs, which these would hide. --gpu-bind=none would also show it
# those of other jobs, where no cgroup holds them back.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" onav "$command" --only train "$@"
