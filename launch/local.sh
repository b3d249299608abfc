#!/usr/bin/env bash
# Runs faceage as several processes on this machine, joined over loopback.
#
#   launch/local.sh [--dry-run] [OPTIONS] -- train --config=abc_swin --workdir=runs/two
#
#   --processes=2   how many
#   --devices=1     devices for each
#   --platform=cpu  cpu, or gpu to deal out the visible cards
#   --port=N        the coordinator's; default: a free one
#   --restarts=10   how often to start again after a preemption (status 75) or a transient failure (69)
#
# FACEAGE names the command (default: faceage). SIGTERM to this script saves, and ends it with status 75.

# Bash 5.2 dies if a trap fires while it parses a command substitution in parentheses, so backticks are used.
# shellcheck disable=SC2006
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

options="processes devices platform port restarts"
processes=2 devices=1 platform=cpu port="" restarts=10
parse_options "$@"
require_command
require_numbers processes devices restarts
((processes && devices)) || die "--processes and --devices must be 1 or more"
[[ $platform == cpu || $platform == gpu ]] || die "--platform is cpu or gpu"
IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((processes * devices - 1)))}"

pids=()
stopping=false
trap 'stopping=true; kill -TERM ${pids[@]+"${pids[@]}"} 2>/dev/null || true' TERM INT

start_all() {
  local address id environment line
  address=127.0.0.1:${port:-`python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'`}
  pids=()
  for ((id = 0; id < processes; id++)); do
    if [[ $platform == cpu ]]; then
      environment=(JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$devices")
    else
      environment=("JAX_PLATFORMS=cuda,cpu" "CUDA_VISIBLE_DEVICES=`IFS=, && echo "${cards[*]:id*devices:devices}"`")
    fi
    line=(env "${environment[@]}" "${FACEAGE:-faceage}" "${command[@]}"
      "--coordinator=$address" "--num_processes=$processes" "--process_id=$id")
    if $dry_run; then
      quoted "${line[@]}"
    else
      "${line[@]}" &
      pids+=($!)
    fi
  done
}

# Sets `status`.
wait_for_all() {
  local pid own statuses=()
  for pid in "${pids[@]}"; do
    # A trapped signal cuts `wait` short.
    while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done
    own=0
    wait "$pid" || own=$?
    statuses+=("$own")
  done
  pids=()
  status=`overall_status "${statuses[@]}"`
}

while true; do
  start_all
  $dry_run && exit 0
  wait_for_all
  if ! is_resumable "$status" || ((restarts-- == 0)) || $stopping; then exit "$status"; fi
  say "the run ended with status $status; starting it again"
  ((status == PREEMPTED)) || pause || true
  if $stopping; then exit "$PREEMPTED"; fi
done
