# Bash reads this after its profile. Debian's profile replaces PATH, which would hide the image's programs.
if [ -n "${SANDFLEET_PATH-}" ]; then
    _sandfleet_rest="$SANDFLEET_PATH:" _sandfleet_lost=
    while [ -n "$_sandfleet_rest" ]; do
        _sandfleet_entry="${_sandfleet_rest%%:*}" _sandfleet_rest="${_sandfleet_rest#*:}"
        case ":$PATH::" in
            *":$_sandfleet_entry:"*) ;;
            *) _sandfleet_lost="$_sandfleet_lost$_sandfleet_entry:" ;;
        esac
    done
    PATH="$_sandfleet_lost$PATH"
    [ "${BASH_ENV-}" != "${BASH_SOURCE[0]}" ] || unset BASH_ENV
    export -n PROMPT_COMMAND
    unset SANDFLEET_PATH _sandfleet_rest _sandfleet_lost _sandfleet_entry
fi

# This shell leads a session, which envd's does not. If it replaced itself with `setsid`, as it does with a last
# command, that would fork and exit with 0 at once. A trap makes the shell stay and wait, and so does a subshell
# where the command itself says `exec`.
case "${BASH_EXECUTION_STRING-}" in
    *"exec setsid "*) (eval "$BASH_EXECUTION_STRING"); exit ;;
    *setsid*) [ -n "$(trap -p EXIT)" ] || trap : EXIT ;;
esac
