# shellcheck shell=bash
# Shared by the launchers.

readonly PREEMPTED=75   # faceage saved after SIGTERM; running it again resumes.
readonly UNAVAILABLE=69 # Storage, the Hub or another host failed, perhaps only for a while.
readonly ABORTED=134    # JAX noticed a lost host before faceage did.
dry_run=false

say() {
  echo "${0##*/}: $*" >&2
}

die() {
  say "$@"
  exit 2
}

pause() {
  sleep "${FACEAGE_POLL_SECONDS:-30}"
}

is_resumable() {
  (($1 == PREEMPTED || $1 == UNAVAILABLE || $1 == ABORTED))
}

# Prints the status of a run, given its processes'. One's failure makes the others lose a peer or abort, so
# a plain failure comes first, and death by a signal last.
overall_status() {
  local own rank best=0 status=0
  for own; do
    rank=$((own == 0 ? 0 : own > 128 ? 1 : own == PREEMPTED ? 2 : own == UNAVAILABLE ? 3 : own == 1 ? 4 : 5))
    if ((rank > best)); then best=$rank status=$own; fi
  done
  echo "$status"
}

# Prints the comment at the top of the script.
usage() {
  sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0"
}

# Prints its arguments as one line that a shell reads back unchanged.
quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

run() {
  if $dry_run; then quoted "$@"; else "$@"; fi
}

# Sets the variable of each --name=value, if the caller has declared it in `options`.
# What follows -- goes into `command`.
parse_options() {
  command=()
  local key
  while (($#)); do
    case $1 in
      --dry-run) dry_run=true ;;
      -h | --help) usage && exit 0 ;;
      --) shift && command=("$@") && return ;;
      --*=*)
        key=${1%%=*} && key=${key#--} && key=${key//-/_}
        [[ " ${options:?} " == *" $key "* ]] || die "unknown option ${1%%=*}; see --help"
        printf -v "$key" %s "${1#*=}"
        ;;
      *) die "unexpected $1; options are written --name=value, and faceage's command follows --" ;;
    esac
    shift
  done
}

require_command() {
  [[ ${command[0]:-} == train || ${command[0]:-} == evaluate ]] || die "after --, give train or evaluate and its flags"
}

require_numbers() {
  local key
  for key; do
    [[ ${!key} =~ ^(0|[1-9][0-9]*)$ ]] || die "--${key//_/-} is '${!key}'; set it to a whole number"
  done
}
