#!/usr/bin/env bash
# Cloud TPU VMs through a queued resource. They cost money until they are deleted.
#
#   launch/tpu.sh check --name=N --zone=Z      rents one chip, runs benchmarks/accelerator.py, and deletes it
#   launch/tpu.sh all   --name=N --zone=Z -- train --config=... --data_dir=gs://... --workdir=gs://...
#
# `all` is these four in turn, and deletes the TPU however the run ends:
#
#   launch/tpu.sh create --name=N --zone=Z
#   launch/tpu.sh setup  --name=N --zone=Z     installs this checkout's last commit on every worker
#   launch/tpu.sh run    --name=N --zone=Z -- train ...
#   launch/tpu.sh delete --name=N --zone=Z
#
#   --type=v5litepod-16 (for `check`, v5litepod-1)  --runtime=v2-alpha-tpuv5-lite  --spot=false
#   --project=  --service-account=   default: gcloud's, and the project's
#   --restarts=10   how often to start again after a preemption or a transient failure
#   --dry-run       only print the calls
#
# A run goes on without this script, and the same `run` follows it again. Ctrl-C saves and stops it.
# If the TPU was taken away `run` makes a new one, so give it the options that you gave `create`.

# Bash 5.2 dies if a trap fires while it parses a command substitution in parentheses, so backticks are used.
# shellcheck disable=SC2006
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

readonly PATIENCE=20 # Failures of gcloud in a row.
readonly KEY=~/.ssh/google_compute_engine
# Unless the user lingers, logging out removes the shared memory of a job. The images' own Python can be older
# than 3.14, so uv provides one.
readonly INSTALL="loginctl enable-linger; python3 -m pip install --quiet --upgrade --target=.uv uv \
&& .uv/bin/uv venv --allow-existing --python 3.14 .venv && .uv/bin/uv pip install --quiet --python .venv \
--reinstall-package faceage-jax -c source/constraints.txt './source[tpu,s3]'"

case ${1:-} in
  check | all | create | setup | run | delete) action=$1 && shift ;;
  -h | --help) usage && exit 0 ;;
  *) die "begin with check, all, create, setup, run or delete; see --help" ;;
esac
options="name zone project service_account type runtime spot restarts"
name="" zone="" project="" service_account="" type=v5litepod-16 runtime=v2-alpha-tpuv5-lite spot=false restarts=10
[[ $action != check ]] || type=v5litepod-1
parse_options "$@"
require_numbers restarts
[[ -n $name && -n $zone ]] || die "give --name and --zone"
[[ $spot == true || $spot == false ]] || die "--spot is true or false"
where=("--zone=$zone" ${project:+"--project=$project"})

scratch=`mktemp -d` own_agent="" rented=false
clean_up() {
  set +e
  trap '' HUP PIPE # A closed terminal must not leave the TPU behind.
  trap : INT TERM
  if $rented && ! (tpu_delete); then
    say "$name may still cost money. Run: `quoted "$0" delete "--name=$name" "${where[@]}"`"
    set -- "$UNAVAILABLE"
  fi
  [[ -z $own_agent ]] || kill "$own_agent"
  rm -r "$scratch"
  exit "$1"
}
trap 'clean_up $?' EXIT
trap 'exit 130' INT TERM HUP PIPE

# Does all that can fail on this machine, before anything costs money.
prepare() {
  run git -C "`dirname "$0"`/.." archive "--output=$scratch/faceage.tar" HEAD
  # gcloud copies to several workers only with its key in an agent.
  if $dry_run || ssh-add -T "$KEY.pub" 2>/dev/null; then return; fi
  [[ -d ${KEY%/*} ]] || mkdir -m 700 "${KEY%/*}"
  [[ -f $KEY ]] || ssh-keygen -q -t rsa -f "$KEY"
  eval "`ssh-agent -s`" >/dev/null
  own_agent=$SSH_AGENT_PID
  ssh-add -q "$KEY" || die "could not add $KEY to ssh-agent"
}

# After the Nth failure of gcloud in a row.
wait_or_give_up() {
  tail -n 3 "$scratch/errors" >&2
  if (($1 >= PATIENCE)); then
    say "gcloud keeps failing. If a run is still going on $name, \`run\` follows it again."
    exit "$UNAVAILABLE"
  fi
  pause
}

# Sets `state`, which is GONE if there is no such request, and `initiator`, which is USER or SERVICE.
read_state() {
  local reply failures=0
  until reply=`gcloud compute tpus queued-resources list "${where[@]}" \
    --format='value(name.basename(),state.state,state.stateInitiator)' 2>"$scratch/errors"`; do
    wait_or_give_up $((++failures))
  done
  reply=`awk -v "name=$name" '$1 == name { print $2, $3 }' <<<"$reply"`
  read -r state initiator <<<"${reply:-GONE}"
}

tpu_create() {
  local flags=("--node-id=$name" "--accelerator-type=$type" "--runtime-version=$runtime")
  if $spot; then flags+=(--spot); fi
  [[ -z $service_account ]] || flags+=("--service-account=$service_account")
  run gcloud compute tpus queued-resources create "$name" "${where[@]}" "${flags[@]}"
  while ! $dry_run; do
    pause
    read_state
    case $state in
      ACTIVE) return ;;
      FAILED | SUSPENDED | GONE) die "the request for $name is $state; try again, or another zone or type" ;;
    esac
    say "$name is $state"
  done
}

tpu_delete() {
  local delete=(gcloud compute tpus queued-resources delete "$name" "${where[@]}" --force --quiet) failures=0
  if $dry_run; then quoted "${delete[@]}" && return; fi
  while true; do
    read_state
    case $state in
      GONE) say "there is no $name in $zone"; return ;;
      CREATING | PROVISIONING | SUSPENDING | DELETING) say "$name is $state, and can't be deleted yet" ;;
      *) if "${delete[@]}" 2>"$scratch/errors"; then return; else wait_or_give_up $((++failures)); fi ;;
    esac
    pause
  done
}

# `gcloud ... ssh` or `scp` for all workers, until it gets through. Fails if the TPU is no longer there.
reach() {
  local own failures=0
  while true; do
    own=0
    run gcloud compute tpus tpu-vm "$@" "${where[@]}" --worker=all "--$1-flag=-oServerAliveInterval=15" \
      "--$1-flag=-oConnectTimeout=20" 2>"$scratch/errors" </dev/null || own=$?
    ((own)) || return 0
    ((own != 127)) || die "$name is not set up; run \`setup\` first"
    read_state
    [[ $state == ACTIVE ]] || return 1
    wait_or_give_up $((++failures))
  done
}

worker() {
  reach ssh "$name" "--command=`quoted bash faceage/source/launch/tpu_worker.sh "$@"`"
}

# Shows the workers' new output, and sets `states` to theirs.
poll() {
  local reached=true
  worker poll "$1" >"$scratch/reply" || reached=false
  grep -av '^@state ' "$scratch/reply" || true
  # Not only at a line's start: the workers write at once.
  states=`grep -ao '@state [a-z0-9]*' "$scratch/reply" | sed "s/@state //; s/lost/$UNAVAILABLE/"` || true
  [[ $states != *busy* ]] || die "$name is running another command; to stop that, follow it with \`run\` and press Ctrl-C"
  $reached
}

save_and_exit() {
  trap 'exit 130' INT TERM
  trap '' HUP
  worker stop || true
  say "stopped; the same command resumes" || true
  exit "$PREEMPTED"
}

# Runs a shell command on all workers, or follows it if it is running. Sets `status`.
job() {
  if $dry_run; then worker start ID "$1" && status=0 && return; fi
  status=$PREEMPTED # Stays so if the TPU is taken away.
  poll "$1" || return 0
  trap save_and_exit INT TERM
  if $rented; then trap save_and_exit HUP; fi # The TPU is about to be deleted.
  if [[ $states == *running* ]]; then
    say "following the command that is already running on $name"
  else
    worker start "`date +%Y%m%d-%H%M%S`-$RANDOM" "$1" || true
  fi
  while poll "$1"; do
    if [[ $states != *running* ]]; then
      # shellcheck disable=SC2086 # A word for each worker.
      status=`overall_status $states`
      break
    fi
    # The rest would wait for a worker that has failed.
    if [[ $states == *[1-9]* ]]; then worker stop || break; fi
    pause
  done
  trap 'exit 130' INT TERM HUP
}

install() {
  status=$PREEMPTED
  reach scp "$scratch/faceage.tar" "$name:faceage.tar" || return 0
  reach ssh "$name" "--command=rm -rf faceage/source && mkdir -p faceage/source && tar -xf faceage.tar -C faceage/source" ||
    return 0
  job "$INSTALL"
}

# Runs a program to its end, through preemptions. The first argument says whether the workers are set up.
see_through() {
  local installed=$1 program
  program="exec `quoted env JAX_PLATFORMS=tpu,cpu PYTHONUNBUFFERED=1 "${@:2}"`"
  while true; do
    if ! $installed; then
      install
      ((status)) || installed=true
    fi
    if $installed; then job "$program"; fi
    ((status != 0 && status != 2 && status != 65 && restarts-- > 0)) || return "$status"
    read_state
    if [[ $state == ACTIVE ]]; then
      is_resumable "$status" || return "$status"
      say "the run ended with status $status; starting it again"
      pause
    elif [[ $state =~ SUSPEND|FAILED && $initiator != USER ]]; then
      say "$name was taken away; requesting it again"
      tpu_delete
      tpu_create
      installed=false
    else
      die "$name is $state in $zone, so nothing can run on it"
    fi
  done
}

# Creates a TPU that is deleted when this script ends.
rent() {
  if ! $dry_run; then
    read_state
    [[ $state == GONE ]] || die "$name exists already; use \`run\` on it, delete it, or give another --name"
  fi
  rented=true
  tpu_create
}

[[ $action != all && $action != run ]] || require_command
[[ $action != check || ${#command[@]} == 0 ]] || die "\`check\` takes no command; \`all\` does"
[[ $action != all || ${command[*]} =~ --workdir[=\ ][a-z0-9]+:// ]] ||
  die "\`all\` deletes the TPU and its disks, so give --workdir=gs://..."
[[ $action == delete ]] || prepare
case $action in
  check) rent; see_through false .venv/bin/python source/benchmarks/accelerator.py ;;
  all) rent; see_through false .venv/bin/faceage "${command[@]}" --cluster=tpu ;;
  create) tpu_create ;;
  setup) install; ((status == 0)) || die "setup ended with status $status; $name is ${state:-ACTIVE}" ;;
  run) see_through true .venv/bin/faceage "${command[@]}" --cluster=tpu ;;
  delete) tpu_delete ;;
esac
