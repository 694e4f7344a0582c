# Sourced by the other scripts.

# Usage: run_tests [--ignored | --include-ignored] FILTER...
# Fails if a filter matches no test, which cargo reports as a success.
run_tests() {
  local flags=() filter tests
  if [[ $1 == --* ]]; then flags=("$1") && shift; fi
  for filter; do
    tests=$(cargo test --quiet --workspace --lib -- --list "${flags[@]}" "$filter")
    if ((${#flags[@]} == 0)); then
      # Without a flag, --list includes the ignored tests, which would not run.
      tests=$(grep -vxFf <(cargo test --quiet --workspace --lib -- --list --ignored "$filter") <<<"$tests" || true)
    fi
    grep -q ': test$' <<<"$tests" || { echo "no test matches the filter $filter" >&2 && exit 1; }
  done
  cargo test --workspace --lib -- "${flags[@]}" "$@"
}
