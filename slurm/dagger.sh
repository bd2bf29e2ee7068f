#!/bin/bash
# Submit DAgger as a chain of jobs: train, collect as an array, train again, and so on.
#
#   bash dagger.sh --train "--nodes=2 --gres=gpu:4 --ntasks-per-node=4" --collect "--array=0-15" \
#       --config RECIPE --data SHARDS --episodes EPISODES --scenes SCENES --out RUN
#
# --train and --collect come first, and hold flags for sbatch. The rest goes to `onav dagger`.
# It prints each job's id. If one fails, Slurm cancels those after it: mend the cause and run this
# again, which submits only the stages that are left.
set -euo pipefail

train=() collect=()
while [[ ${1:-} == --train || ${1:-} == --collect ]]; do
    read -ra "${1#--}" <<< "$2"
    shift 2
done

left=$(onav dagger "$@" --dry_run | sed -n 's/^stages left: //p')
IFS=, read -ra stages <<< "$left"
[[ -n $left ]] || echo "The run is complete, so there is nothing to submit." >&2
after=()
for stage in ${stages[@]+"${stages[@]}"}; do
    read -r kind round <<< "$stage"
    if [[ $kind == train ]]; then
        site=(${train[@]+"${train[@]}"})
    else
        site=(${collect[@]+"${collect[@]}"})
    fi
    job=$(sbatch --parsable --job-name="onav-$kind-$round" ${after[@]+"${after[@]}"} \
        ${site[@]+"${site[@]}"} "$(dirname "$0")/dagger_$kind.sbatch" "$@")
    echo "${job%%;*} $kind $round"
    after=(--dependency="afterok:${job%%;*}" --kill-on-invalid-dep=yes)
done
