#!/bin/bash
# Submit rounds as a chain of jobs: train, collect as an array, train again, and so on.
#
#   bash dagger.sh --train "--nodes=2 --gres=gpu:4 --ntasks-per-node=4" --collect "--array=0-15" \
#       --config RECIPE --data SHARDS --episodes EPISODES --scenes SCENES --out RUN
#
# --train and --collect come first, and hold flags for sbatch. The rest goes to `onav dagger`.
# With the word reinforce before them, it goes to `onav reinforce` instead.
# Quotes inside them keep a value whole, as in --train "--comment='first try'".
# It prints each job's id. If one fails, Slurm cancels those after it: mend the cause and run this
# again, which submits only the stages that are left.
set -euo pipefail

command=dagger
if [[ ${1:-} == reinforce ]]; then
    command=$1
    shift
fi

train=() collect=()
while [[ ${1:-} =~ ^--(train|collect)(=|$) ]]; do
    kind=${BASH_REMATCH[1]}
    if [[ $1 == *=* ]]; then
        flags=${1#*=}
    else
        flags=${2?"$1 needs flags for sbatch, in one pair of quotes."}
        shift
    fi
    shift
    # xargs splits at spaces outside quotes, as a shell does, but expands and runs nothing.
    if ! words=$(xargs printf '%s\n' <<< "$flags"); then
        echo "error: A quote is not closed in --$kind $flags" >&2
        exit 1
    fi
    while IFS= read -r word; do
        [[ -n $word ]] || continue
        if [[ $kind == train ]]; then
            train+=("$word")
        else
            collect+=("$word")
        fi
    done <<< "$words"
done

left=$(onav "$command" "$@" --dry_run | sed -n 's/^stages left: //p')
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
        ${site[@]+"${site[@]}"} "$(dirname "$0")/dagger_$kind.sbatch" "$command" "$@")
    echo "${job%%;*} $kind $round"
    after=(--dependency="afterok:${job%%;*}" --kill-on-invalid-dep=yes)
done
