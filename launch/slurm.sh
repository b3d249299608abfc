#!/usr/bin/env bash
# Submits faceage to Slurm, with one task on each node that uses all of the job's GPUs there.
#
#   launch/slurm.sh [--dry-run] [OPTIONS] -- train --config=abc_swin:dataset=morph2 --workdir=/shared/run
#   launch/slurm.sh --folds=0-81 -- evaluate --config=abc_swin:dataset=fgnet --workdir=/shared/lopo
#   launch/slurm.sh --trials=0-2 -- train --config=abc_swin:dataset=morph2 --sweep=epochs=10,20,40
#
#   --nodes=1  --gpus=1 (a node; 0 for none)  --cpus=N (a node; default: 8 for each GPU)  --time=24:00:00
#   --memory=  --partition=  --account=       default: the cluster's
#   --folds=0-4   an array job with a fold of `evaluate` in each task; 0-81%8 runs eight at a time
#   --trials=0-5  the same, with a trial of `train --sweep` in each task
#   --grace=120   seconds before the time limit at which the run saves, to be requeued
#   --restarts=10 how often a transient failure (status 69) requeues the job
#
# The job inherits this shell's environment and folder. FACEAGE names the command (default: faceage).
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

options="nodes gpus cpus time memory partition account folds trials grace restarts"
nodes=1 gpus=1 cpus="" time=24:00:00 memory="" partition="" account="" folds="" trials="" grace=120 restarts=10
parse_options "$@"
require_command
require_numbers nodes gpus grace restarts
cpus=${cpus:-$((gpus ? 8 * gpus : 8))}
require_numbers cpus
[[ -z $folds || ${command[0]} == evaluate ]] || die "--folds goes with evaluate"
[[ -z $trials || "${command[*]}" == train*" --sweep"* ]] || die "--trials goes with train and --sweep"

flags=(--job-name=faceage "--nodes=$nodes" --ntasks-per-node=1 "--cpus-per-task=$cpus" "--time=$time"
  --requeue --open-mode=append "--signal=TERM@$grace")
((gpus == 0)) || flags+=("--gpus-per-node=$gpus")
[[ -z $memory ]] || flags+=("--mem=$memory")
[[ -z $partition ]] || flags+=("--partition=$partition")
[[ -z $account ]] || flags+=("--account=$account")
[[ -z $folds$trials ]] || flags+=("--array=$folds$trials")

# A login node's JAX_PLATFORMS=cpu must not follow a job to its GPUs. Another maker's, such as rocm, does.
platforms=${JAX_PLATFORMS:-cpu}
if ((gpus == 0)); then platforms=cpu; elif [[ $platforms == cpu* ]]; then platforms=cuda,cpu; fi
run sbatch "${flags[@]}" "$(dirname "$0")/slurm_job.sh" "$restarts" \
  env "JAX_PLATFORMS=$platforms" "${FACEAGE:-faceage}" "${command[@]}"
