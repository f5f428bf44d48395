# Bash reads this after its profile. Debian's profile replaces PATH, which would hide the image's programs.
if [ -n "${SANDFLEET_PATH-}" ]; then
    _sandfleet_rest="$SANDFLEET_PATH:" _sandfleet_lost= _sandfleet_before= _sandfleet_kept=
    while [ -n "$_sandfleet_rest" ]; do
        _sandfleet_entry="${_sandfleet_rest%%:*}" _sandfleet_rest="${_sandfleet_rest#*:}"
        case ":$PATH::" in
            *":$_sandfleet_entry:"*)
                _sandfleet_before="$_sandfleet_before$_sandfleet_lost" _sandfleet_lost= _sandfleet_kept=1
                ;;
            *) _sandfleet_lost="$_sandfleet_lost$_sandfleet_entry:" ;;
        esac
    done
    # What followed the last entry that is left goes to the end, where it hides none of the system's programs.
    if [ -n "$_sandfleet_kept" ]; then
        PATH="$_sandfleet_before$PATH${_sandfleet_lost:+:${_sandfleet_lost%:}}"
    else
        PATH="$_sandfleet_lost$PATH"
    fi
    [ "${BASH_ENV-}" != "${BASH_SOURCE[0]}" ] || unset BASH_ENV
    export -n PROMPT_COMMAND
    unset SANDFLEET_PATH _sandfleet_rest _sandfleet_lost _sandfleet_before _sandfleet_kept _sandfleet_entry
fi

# This shell leads a session, which envd's does not. If it replaced itself with `setsid`, as it does with a last
# command, that would fork and exit with 0 at once. A trap makes the shell stay and wait, and so does a subshell
# where the command itself says `exec`.
case "${BASH_EXECUTION_STRING-}" in
    *"exec setsid "*) (eval "$BASH_EXECUTION_STRING"); exit ;;
    *setsid*) [ -n "$(trap -p EXIT)" ] || trap : EXIT ;;
esac
